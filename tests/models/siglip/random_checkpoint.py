"""A checkpoint with the shape of google/siglip-so400m-patch14-384 and random weights, for a host with no network."""

import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, processors

SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
PICTURE_SIZE = 384


def write_random_checkpoint(folder: Path, device: str, tower: dict[str, int] = SO400M) -> None:
    config = transformers.SiglipConfig(
        text_config=tower, vision_config=tower | {"image_size": PICTURE_SIZE, "patch_size": 14}
    )
    torch.manual_seed(0)
    with torch.device(device):
        transformers.SiglipModel(config).save_pretrained(folder)
    processor = {"size": {"height": PICTURE_SIZE, "width": PICTURE_SIZE}, "resample": 3}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_processor_type": "SiglipImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    # A token a character: texts are padded to one length, so the vocabulary has no bearing on speed.
    vocabulary = {piece: id for id, piece in enumerate(["</s>", "<unk>", *string.printable])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>", "tokenizer_class": "Characters"}))
