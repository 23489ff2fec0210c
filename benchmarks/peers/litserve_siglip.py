"""SigLIP behind LitServe with batching, and torchcodec for videos. It runs in the peers' environment."""

import json
import sys
from functools import cache
from io import BytesIO

import litserve
import torch
import transformers
from PIL import Image
from torchcodec.decoders import VideoDecoder

order = json.loads(sys.argv[1])


class Siglip(litserve.LitAPI):
    def setup(self, device):
        torch.set_num_threads(order["threads"])
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        checkpoint = {"pretrained_model_name_or_path": order["source"], "revision": order["revision"]}
        self.model = transformers.AutoModel.from_pretrained(**checkpoint, dtype=order["dtype"])
        self.pictures = transformers.AutoImageProcessor.from_pretrained(**checkpoint)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(**checkpoint)
        self.label_vectors = cache(lambda labels: self.read([f"a photo of {x}." for x in json.loads(labels)]))

    def decode_request(self, request):
        if request["kind"] == "text":
            return request["input"], None
        content = request["input"].file.read()
        if request["kind"] == "image":
            frames = [Image.open(BytesIO(content)).convert("RGB")]
        else:
            video = VideoDecoder(content, seek_mode="approximate", num_ffmpeg_threads=order["threads"])
            start, length = video.metadata.begin_stream_seconds, video.metadata.duration_seconds
            frames = list(video.get_frames_played_at([start + length * (x + 0.5) / 10 for x in range(10)]).data)
        return self.pictures(images=frames, return_tensors="pt").pixel_values, request.get("labels")

    def batch(self, inputs):
        return inputs

    def read(self, texts):
        ids = self.tokenizer(texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt").input_ids
        return torch.nn.functional.normalize(self.model.text_model(ids).pooler_output)

    @torch.inference_mode()
    def predict(self, batch):
        inputs, labels = [given for given, _ in batch], batch[0][1]
        if isinstance(inputs[0], str):
            return self.read(inputs).tolist()
        seen = self.model.vision_model(torch.cat(inputs).to(self.model.dtype)).pooler_output
        frames = torch.nn.functional.normalize(seen).split([len(x) for x in inputs])
        vectors = torch.nn.functional.normalize(torch.stack([x.mean(0) for x in frames]))
        if labels:
            return (vectors @ self.label_vectors(labels).T * self.model.logit_scale.exp()).softmax(-1).tolist()
        return vectors.tolist()

    def encode_response(self, output):
        return {"embedding": output}


if __name__ == "__main__":
    api = Siglip(max_batch_size=order["batch"], batch_timeout=0.01)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=order["workers"], timeout=False)
    server.run("127.0.0.1", order["port"], num_api_servers=1, log_level="error", generate_client_file=False)
