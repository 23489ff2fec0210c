"""Checks SEED-LLaMA on its published weights, through the queue. It exits with 1 if a check fails.

Run with `python -m benchmarks.seed_weights --catalog FILE`, where FILE gives `seed-llama-8b` its device or folders.
SigLIP judges what the model draws. The model must then name what it sees in those pictures, from their pixels.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from framequeue.catalog import BUILT_IN
from tests.support.servers import Api, Site, eventually

MODEL, JUDGE = "seed-llama-8b", "siglip2-base"
SUBJECTS = ["dog", "car", "pizza", "mountain", "flower", "bird", "boat", "horse"]
NEEDED = 6  # By chance, the judge would agree so often once in 12,000 runs.


def result(api: Api, task: str, *inputs: object, model: str = MODEL, **params: object) -> dict:
    job = api.finished(api.submit(*inputs, task=task, model=model, params=params), 36_000)
    if job["error"] or job["result"].get("warnings"):
        sys.exit(f"{task} failed: {job['error'] or job['result']['warnings']}")
    return job["result"]


def check_subject(api: Api, subject: str, out: Path) -> dict[str, bool]:
    def judged(address: str) -> str:
        return result(api, "classify", {"url": address}, model=JUDGE, labels=SUBJECTS)["labels"][0][0]["label"]

    asked = {"prompt": f"Generate an image of a {subject}.", "force_image": True, "max_new_tokens": 34, "seed": 0}
    (drawn,) = result(api, "generate", **asked)["images"]
    seen = result(api, "generate", {"url": drawn}, prompt="<image> What is in this image?", max_new_tokens=32)
    (again,) = result(api, "detokenize", {"image_ids": seen["input_image_ids"][0]}, seed=0)["images"]
    for name, address in ((subject, drawn), (f"{subject}-again", again)):
        (out / f"{name}.png").write_bytes(api.get(address).raise_for_status().content)
    print(f"{subject}: {seen['text']!r}", flush=True)
    return {
        "draws what is asked for": judged(drawn) == subject,
        "names what it is shown": subject in seen["text"].lower(),
        "a picture survives tokenize and detokenize": judged(again) == subject,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", type=Path, default=BUILT_IN)
    parser.add_argument("--out", type=Path, default=Path("seed-pictures"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), catalog=options.catalog.resolve()) as site:
        api = site.listen("serve", "--model", MODEL)
        eventually(lambda: api.get("/readyz").is_success, 36_000, alive=api.process)
        checks = [check_subject(api, subject, options.out) for subject in SUBJECTS]
    counts = {name: sum(check[name] for check in checks) for name in checks[0]}
    for name, count in counts.items():
        print(f"{'pass' if count >= NEEDED else 'FAIL'}: {name}, {count} of {len(SUBJECTS)}")
    sys.exit(min(counts.values()) < NEEDED)


if __name__ == "__main__":
    main()
