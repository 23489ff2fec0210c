"""Captions through the queue beside a plain transformers loop, with the same frames, tiles and tokens.

Run with `python -m benchmarks.captions FOLDER`, where FOLDER and its subfolders hold photos and videos.
The loop is made to write the very tokens of our captions, which also shows how often it would have chosen them.
"""

import argparse
import mimetypes
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
import transformers

from benchmarks.ceilings import FLOATS
from framequeue.backends.cpu import machine
from framequeue.catalog import Entry, load_catalog
from framequeue.models.image_text.model import default_prompt
from tests.models.generation.files import shown_whole
from tests.models.generation.reference import ImageText
from tests.support.servers import Api, Site, eventually


def through_the_queue(api: Api, entry: Entry, files: list[Path], params: dict) -> tuple[list[dict], float]:
    began = time.perf_counter()
    jobs = [api.submit(file, task="caption", model=entry.name, params=params) for file in files]
    results = [api.finished(job, 3600)["result"] for job in jobs]
    return results, time.perf_counter() - began


def plain_caption(plain: ImageText, file: Path, result: dict) -> tuple[list[bool], float]:
    """Whether each token was its own choice, and the seconds from the file to the text."""
    tokens, agreed = plain.reply_tokens(result), []

    def follow(_, scores: torch.Tensor) -> torch.Tensor:
        token = tokens[len(agreed)]
        agreed.append(scores[0].argmax().item() == token)
        scores[0, token] = torch.inf
        return scores

    began = time.perf_counter()
    shown = shown_whole(file)
    inputs = plain.inputs(shown, default_prompt(shown.kind))
    with torch.inference_mode():
        written = plain.model.generate(**inputs, max_new_tokens=len(tokens), logits_processor=[follow], use_cache=True)
    plain.tokenizer.decode(written[0, -len(tokens) :])
    seconds = time.perf_counter() - began
    assert inputs["input_ids"].shape[1] == result["usage"]["prompt_tokens"] and len(agreed) == len(tokens)
    return agreed, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="smolvlm2-500m")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    entry, params = load_catalog(None)[options.model], {"max_new_tokens": options.max_new_tokens}
    files = [(mimetypes.guess_type(file)[0] or "", file) for file in sorted(options.folder.rglob("*"))]
    photos, videos = ([file for kind, file in files if kind.startswith(wanted)] for wanted in ("image/", "video/"))
    sets = {"videos": videos[:10], "photos": photos[:16], "a lone video": videos[:1], "a lone photo": photos[:1]}

    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        api = site.listen("serve", "--model", entry.name)
        eventually(lambda: api.get("/readyz").is_success, 1800, alive=api.process)
        through_the_queue(api, entry, photos[-2:], {"max_new_tokens": 4})
        ours = {name: through_the_queue(api, entry, files, params) for name, files in sets.items()}
        number_types = api.workers(entry.name)[0]["facts"]["number_types"]
    print(f"{entry.name} on {machine.cores()} cores of {machine.processor()}: {number_types}")
    for name, (results, seconds) in ours.items():
        print(f"{name}: {len(results)} in {seconds:.1f} s", flush=True)

    # A whole run in a slow float type would take hours, so one short caption picks the type.
    torch.set_num_threads(machine.cores())
    short = ours["a lone photo"][0][0] | {"text": " ".join(["word"] * 16), "finish_reason": "length"}
    trials = {}
    for dtype in FLOATS.values():
        plain = ImageText(entry.source, revision=entry.revision, dtype=dtype)
        trials[dtype] = plain_caption(plain, photos[0], short)[1]
        print(f"plain transformers in {dtype}: {trials[dtype]:.1f} s for a photo and 16 tokens", flush=True)

    for dtype in dict.fromkeys([torch.float32, min(trials, key=trials.get)]):
        plain = ImageText(entry.source, revision=entry.revision, dtype=dtype)
        for name, (results, seconds) in ours.items():
            runs = [plain_caption(plain, file, result) for file, result in zip(sets[name], results, strict=True)]
            agreed, theirs = [x for run, _ in runs for x in run], sum(seconds for _, seconds in runs)
            print(
                f"{name}, {len(agreed) / len(runs):.0f} tokens each, a minute:"
                f" framequeue {60 * len(runs) / seconds:.2f},"
                f" plain {dtype} {60 * len(runs) / theirs:.2f}, ratio {theirs / seconds:.2f};"
                f" next tokens that agree {fmean(agreed):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
