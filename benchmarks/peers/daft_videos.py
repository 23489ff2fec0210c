"""Video embeddings in Daft. It runs in the peers' environment.

The frames that framequeue took come from Daft's `video_frames`, and go through a class UDF with transformers in fp32.
The model is loaded before the clock starts.
"""

import json
import sys
import time

import av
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


def on_its_own_clock(path, times):
    """To the tick, so that a seek lands on a keyframe and not in the group before it."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        clock, first = stream.time_base, stream.start_time or 0
    return [float((first + round(time / clock)) * clock) for time in times]


def run(videos):
    paths, times = zip(*((path, time) for path, times in videos.items() for time in times), strict=True)
    table = daft.from_pydict({"path": list(paths), "time": list(times)})
    at, file = daft.col("time"), daft.functions.video_file(daft.col("path"))
    sampled = daft.functions.video_frames(file, start_time=at, end_time=at + 0.001, width=size, height=size)
    # A frame to a batch, so that they are decoded side by side and while the model runs.
    frames = table.into_batches(1).with_column("frame", sampled).explode("frame")
    rows = frames.select("path", Embedder().embed(daft.col("frame")["data"]).alias("embedding")).to_pylist()
    vectors = {path: [] for path in videos}
    for row in rows:
        vectors[row["path"].removeprefix("file://")].append(row["embedding"] / np.linalg.norm(row["embedding"]))
    return len(rows), {path: np.mean(each, axis=0).tolist() for path, each in vectors.items()}


with torch.inference_mode():
    model(torch.zeros(4, 3, size, size))
wanted = {path: on_its_own_clock(path, times) for path, times in order["videos"].items()}
began = time.perf_counter()
count, embeddings = run(wanted)
assert count == sum(map(len, wanted.values())), f"Daft took {count} frames"
print(json.dumps({"seconds": time.perf_counter() - began, "frames": count, "embeddings": embeddings}))
