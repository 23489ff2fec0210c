"""Checks and times captions on a GPU, from decoded pictures to text, beside plain transformers in fp16.

Run with `python -m benchmarks.accelerator_captions`. It needs only the model code.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
import transformers

from framequeue.backends.devices import pin_gpu
from framequeue.catalog import load_catalog
from framequeue.models import Frames, Unfinished, sample_pictures
from framequeue.models.image_text.model import default_prompt
from framequeue.models.weights import checkpoint_folder
from tests.models.generation.driving import load, prepare
from tests.models.generation.reference import ImageText

BATCH, TOKENS = 64, 128


def with_random_weights(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder, dirs_exist_ok=True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.from_pretrained(folder)
        transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    shutil.copy(source / "generation_config.json", folder)
    return folder


def ours(model, inputs: list[Frames]) -> list[dict]:
    """As a worker feeds it: a job is prepared when there is room for it."""
    waiting, running, results = inputs[::-1], [], []
    while waiting or running:
        while waiting and len(running) < BATCH:
            running.append(prepare(model, waiting.pop(), max_new_tokens=TOKENS))
        replies = model.run(running)
        results += [reply for reply in replies if not isinstance(reply, Unfinished)]
        running = [job for job, reply in zip(running, replies, strict=True) if isinstance(reply, Unfinished)]
    return results


def plain_batch(plain: ImageText, inputs: list[Frames]) -> None:
    each = [plain.inputs(shown, default_prompt(shown.kind)) for shown in inputs]
    batch = {name: torch.cat([x[name] for x in each]) for name in each[0]}
    plain.tokenizer.batch_decode(plain.model.generate(**batch, max_new_tokens=TOKENS, use_cache=True))


def rate(work: Callable[[list[Frames]], object], inputs: list[Frames], warm_up: list[Frames]) -> float:
    work(warm_up)
    began = time.perf_counter()
    work(inputs)
    return len(inputs) / (time.perf_counter() - began)


def score_error(model, plain: ImageText, shown: Frames) -> float:
    """The mean gap between our log-probabilities and fp32's, in nats."""
    text = " A small bird sits on the fence of a garden and looks at the camera."
    tokens = plain.tokenizer(text, add_special_tokens=False).input_ids
    script = iter(tokens)
    options = {"max_new_tokens": len(tokens), "prefix_allowed_tokens_fn": lambda *_: [next(script)]}
    expected = plain.generate(shown, default_prompt(shown.kind), use_cache=True, **options).logprobs
    (score,) = model.run([prepare(model, shown, task="score", continuations=[text])])[0]["scores"]
    return fmean(abs(a - b) for a, b in zip(score["logprobs"], expected, strict=True))


def benchmark(class_path: str, folder: Path) -> bool:
    photos = [Frames("image", pixels[None], None) for pixels in sample_pictures((768, 512), 8)]
    video = Frames("video", sample_pictures((910, 512), 10), [0.5 + x for x in range(10)], (0, 10))
    began = time.perf_counter()
    model = load(class_path, folder, device="cuda:0", precision="auto", batch_size=BATCH)
    print(f"{torch.cuda.get_device_name()}: loaded in {time.perf_counter() - began:.0f} s, {model.backend.precisions}")
    plain = ImageText(folder)
    plain.model.cuda()
    error = max(score_error(model, plain, shown) for shown in (photos[3], video))
    print(f"log-probabilities differ from fp32's by {error:.4f} on average")

    plain = ImageText(folder, dtype=torch.float16)
    plain.model.cuda()
    for name, inputs in (("photos", photos * 8), ("videos", [video] * BATCH)):
        rates = {
            "framequeue, two batches waiting": rate(lambda x: ours(model, x), inputs * 2, inputs),
            "framequeue, one at a time": rate(lambda x: [ours(model, [one]) for one in x], inputs[:3], inputs[:1]),
            "plain, one at a time": rate(lambda x: plain_batch(plain, x), inputs[:1], inputs[:1]),
            f"plain, a batch of {BATCH}": rate(lambda x: plain_batch(plain, x), inputs, inputs),
        }
        print(*(f"{name} a second, {how}: {value:.2f}" for how, value in rates.items()), sep="\n", flush=True)
    return error < 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="smolvlm2-500m")
    parser.add_argument("--random", type=Path, help="a checkpoint's folder without weights, which are then made up")
    options = parser.parse_args()
    pin_gpu(options.device)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    entry = load_catalog(None)[options.model]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (
            with_random_weights(options.random, Path(scratch)) if options.random else checkpoint_folder(entry, print)
        )
        sys.exit(0 if benchmark(entry.class_path, folder) else 1)


if __name__ == "__main__":
    main()
