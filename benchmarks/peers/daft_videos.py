"""Video embeddings in Daft. It runs in the peers' environment.

Frames come from Daft's `video_frames`, and go through a class UDF with transformers in fp32.
The model is loaded before the clock starts.
"""

import json
import sys
import time

import daft
import numpy as np
import torch
import transformers

transformers.logging.set_verbosity_error()
order = json.loads(sys.argv[1])
model = transformers.SiglipVisionModel.from_pretrained(order["source"], revision=order["revision"])
processor = transformers.AutoImageProcessor.from_pretrained(order["source"], revision=order["revision"])
size = model.config.image_size
loaded = sys.modules["loaded"] = type(sys)("loaded")  # So that the UDF finds the weights, and does not pickle them.
loaded.model, loaded.processor = model, processor


@daft.cls(use_process=False)
class Embedder:
    @daft.method.batch(
        return_dtype=daft.DataType.embedding(daft.DataType.float32(), model.config.hidden_size), batch_size=16
    )
    def embed(self, frames):
        import loaded

        with torch.inference_mode():
            pixels = loaded.processor(images=frames.to_pylist(), return_tensors="pt")
            return list(loaded.model(**pixels).pooler_output.numpy())


def run(videos):
    table = daft.from_pydict({"path": list(videos), "step": [length / order["frames"] for length in videos.values()]})
    step, file = daft.col("step"), daft.functions.video_file(daft.col("path"))
    sampled = daft.functions.video_frames(
        file, start_time=step / 2, sample_interval_seconds=step, width=size, height=size
    )
    # A video to a batch, so that they are decoded side by side and while the model runs.
    frames = table.into_batches(1).with_column("frame", sampled).explode("frame")
    rows = frames.select("path", Embedder().embed(daft.col("frame")["data"]).alias("embedding")).to_pylist()
    vectors = {path: [] for path in videos}
    for row in rows:
        vectors[row["path"].removeprefix("file://")].append(row["embedding"] / np.linalg.norm(row["embedding"]))
    return len(rows), {path: np.mean(each, axis=0).tolist() for path, each in vectors.items()}


with torch.inference_mode():
    model(torch.zeros(4, 3, size, size))
began = time.perf_counter()
count, embeddings = run(order["videos"])
print(json.dumps({"seconds": time.perf_counter() - began, "frames": count, "embeddings": embeddings}))
