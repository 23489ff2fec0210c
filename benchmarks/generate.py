"""Eight `generate` jobs that wait together, against the same eight one at a time, through the queue.

Run with `python -m benchmarks.generate`. Each job has a photo in its prompt, and answers with a picture and text.
The weights are random and far smaller than SEED-LLaMA's. With `--catalog FILE` it runs that file's `seed-llama-8b`.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from PIL import Image

from framequeue.backends.cpu import machine
from framequeue.models import sample_pictures
from tests.models.seed import checkpoints
from tests.support.inputs import encoded
from tests.support.servers import Api, Site, eventually

MODEL, JOBS, STEPS = "seed-llama-8b", 8, 20
ASKED = {"prompt": "<image> Draw it in winter.", "force_image": True, "temperature": 0.7, "top_k": 50, "top_p": 0.5}


def stand_in(folder: Path, width: int, layers: int) -> Path:
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 64)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    checkpoints.seed_llama(folder, eagerness=0, **sizes, **heads)  # Every answer is then as long as allowed.
    (catalog := folder / "catalog.toml").write_text(checkpoints.catalog_table(MODEL, folder, "auto", steps=STEPS))
    return catalog


def timed(api: Api, groups: list[list[tuple[bytes, dict]]]) -> tuple[float, list[dict]]:
    """Each group is submitted once the one before has its PNGs."""
    began, results = time.perf_counter(), []
    for group in groups:
        for job in [api.submit(photo, task="generate", model=MODEL, params=params) for photo, params in group]:
            results.append(api.finished(job, 36_000)["result"])
            for address in results[-1]["images"]:
                api.get(address).raise_for_status()
    return time.perf_counter() - began, results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", type=Path)
    parser.add_argument("--width", type=int, default=1024, help="of the random Llama")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    photos = [encoded(Image.fromarray(pixels), "JPEG") for pixels in sample_pictures((640, 480), JOBS)]
    jobs = [(x, ASKED | {"seed": seed, "max_new_tokens": options.max_new_tokens}) for seed, x in enumerate(photos)]
    ways = {"one at a time": [[job] for job in jobs], "together": [jobs]}

    with tempfile.TemporaryDirectory() as folder:
        catalog = options.catalog or stand_in(Path(folder), options.width, options.layers)
        with Site(Path(folder), catalog=catalog.resolve()) as site:
            api = site.listen("serve", "--model", MODEL)
            eventually(lambda: api.get("/readyz").is_success, 7200, alive=api.process)
            _, (first,) = timed(api, [jobs[:1]])
            drawn = api.submit({"image_ids": first["image_ids"][0]}, task="detokenize", model=MODEL)
            print(f"{machine.cores()} cores of {machine.processor()}: {api.workers(MODEL)[0]['facts']['number_types']}")
            print(f"drawing one picture: {api.finished(drawn, 36_000)['timings']['model']:.2f} s")
            rounds = [{way: timed(api, groups) for way, groups in ways.items()} for _ in range(options.rounds)]

    for way in ways:
        results = rounds[0][way][1]
        tokens, pictures = sum(x["usage"]["completion_tokens"] for x in results), sum(len(x["images"]) for x in results)
        print(f"{way}: {tokens} tokens and {pictures} pictures in {', '.join(f'{x[way][0]:.2f}' for x in rounds)} s")
    alone, together = (median(x[way][0] for x in rounds) for way in ways)
    print(f"ratio of the medians: {alone / together:.2f}")


if __name__ == "__main__":
    main()
