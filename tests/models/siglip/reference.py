"""Plain fp32 transformers, written apart from the product."""

import numpy as np
import torch
import transformers

from framequeue.catalog import load_catalog


class Reference:
    def __init__(self, name):
        entry = load_catalog(None)[name]
        self.model = transformers.AutoModel.from_pretrained(entry.source, revision=entry.revision).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(entry.source, revision=entry.revision)
        self.processor = transformers.SiglipImageProcessorPil.from_pretrained(entry.source, revision=entry.revision)

    def pictures(self, images, **options):
        pixels = self.processor(images, return_tensors="pt", **options)["pixel_values"]
        return self._vectors(self.model.vision_model, pixels)

    def texts(self, texts):
        options = {"padding": "max_length", "max_length": 64, "truncation": True}
        return self.ids(self.tokenizer([text.lower() for text in texts], **options)["input_ids"])

    def ids(self, ids):
        return self._vectors(self.model.text_model, torch.tensor(ids))

    def logits(self, pictures, texts):
        return pictures @ texts.T * self.model.logit_scale.exp().item() + self.model.logit_bias.item()

    @torch.inference_mode()
    def _vectors(self, tower, rows):
        vectors = torch.cat([tower(part).pooler_output for part in rows.split(4)])
        return torch.nn.functional.normalize(vectors).numpy()


def cosines(ours, theirs):
    """No lengths are divided out, so a vector that is not a unit vector shows."""
    return (np.asarray(ours, np.float64) * np.asarray(theirs)).sum(axis=-1)
