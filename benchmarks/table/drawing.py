"""`generate` on random weights far smaller than SEED-LLaMA's, beside plain transformers and diffusers."""

import tempfile
import time
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import diffusers
import torch
import transformers
from PIL import Image

from benchmarks.ceilings import promising_floats
from benchmarks.generate import ASKED, MODEL, STEPS, stand_in
from benchmarks.table.inputs import Inputs
from benchmarks.table.interfaces import Work, serving, through_each
from benchmarks.table.rows import Row
from tests.models.seed.checkpoints import SIZES

TOKENS = 48


@torch.inference_mode()
def _plain(folder: Path, work: Work, prompt_tokens: int) -> float:
    """Inputs a second, with the text in one batch. It is spared the picture's tokeniser, which is tiny here."""
    diffusers.utils.logging.disable_progress_bar()
    llama = transformers.LlamaForCausalLM.from_pretrained(folder / "llama", dtype=promising_floats()[0])
    painter = diffusers.StableUnCLIPImg2ImgPipeline.from_pretrained(folder / "unclip")
    painter.set_progress_bar_config(disable=True)
    began = time.perf_counter()
    for path in work.inputs:
        with Image.open(path) as photo:
            photo.resize((224, 224))
    sampling = {name: ASKED[name] for name in ("temperature", "top_k", "top_p")}
    ids = torch.randint(3, 100, (len(work.inputs), prompt_tokens))
    llama.generate(ids, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=True, pad_token_id=0, **sampling)
    for _ in work.inputs if work.params["force_image"] else ():
        embedding = torch.randn(1, SIZES["image_embed_width"])
        painter(prompt="", image_embeds=embedding, num_inference_steps=STEPS).images[0].save(BytesIO(), "PNG")
    return len(work.inputs) / (time.perf_counter() - began)


def drawing(inputs: Inputs) -> Iterator[Row]:
    asked = ASKED | {"max_new_tokens": TOKENS, "seed": 0, "raw": True, "inline": True}
    works = [
        Work(
            "`generate`, web photos to text", "generate", MODEL, inputs.web_photos[:8], asked | {"force_image": False}
        ),
        Work("`generate`, camera photos to pictures", "generate", MODEL, inputs.camera_photos, asked),
    ]
    with tempfile.TemporaryDirectory() as folder:
        with serving(MODEL, catalog=stand_in(Path(folder), width=1024, layers=12)) as api:
            rates = [through_each(api, work, rounds=2) for work in works]
            usage = api.run(works[0].inputs[0], task="generate", params=works[0].params)["result"]["usage"]
        for work, ours in zip(works, rates, strict=True):
            peer = {"transformers, batched": _plain(Path(folder), work, usage["prompt_tokens"])}
            yield Row(f"{work.name}, random weights", "inputs/s", ours, peer)
