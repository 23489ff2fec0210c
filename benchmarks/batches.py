"""Batches from a folder to Parquet, timed from the request to the finished report, with the model loaded.

python -m benchmarks.batches photos FOLDER     beside a loop over ready tensors; then live jobs during a batch
python -m benchmarks.batches scale             100,000 and 1,000,000 inputs through a model that does nothing
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import cycle, islice
from pathlib import Path

import psutil
from PIL import Image

from framequeue.catalog import load_catalog
from tests.support.batches import BATCH_CATALOG, Batches
from tests.support.inputs import picture
from tests.support.servers import Site

MODEL = "siglip2-base"
LIVE_JOBS = 8


@contextmanager
def fleet(model: str, batch_size: int | None = None) -> Iterator[Batches]:
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), allow="/", catalog=BATCH_CATALOG) as site:
        if batch_size:
            site.values["catalog"] = catalog = site.folder / "catalog.toml"
            catalog.write_text(f"[models.{model}]\nbatch_size = {batch_size}")
        site.start_valkey()
        batches = Batches(site.listen("api"))
        batches.site, batches.dispatcher = site, site.start("dispatcher")
        batches.worker = site.worker(batches.api, model, seconds=900)
        yield batches


def linked(folder: Path, files: list[Path], count: int) -> Path:
    folder.mkdir()
    for number, file in enumerate(islice(cycle(files), count)):
        (folder / f"{number}{file.suffix}").symlink_to(file.resolve())
    return folder


def timed(batches: Batches, source: Path, **fields) -> tuple[float, dict]:
    batch = batches.start(source, source.with_suffix(".out"), **fields)
    while not (batch := batches.get(batch))["finished_at"]:
        assert batch["status"] != "paused", batch["error"]
        time.sleep(0.5)
    assert (batch["status"], batch["counts"]["failed"]) == ("succeeded", 0), batch
    ended, began = (datetime.fromisoformat(batch[name]) for name in ("finished_at", "created_at"))
    return (ended - began).total_seconds(), batch


def stages(batch: dict) -> str:
    return ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in batch["effort"]["stages"].items())


def _is_web_size(file: Path) -> bool:
    if file.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return False
    with Image.open(file) as image:
        return image.mode == "RGB" and image.width * image.height <= 5e6


def photos(folder: Path, count: int, batch_size: int | None) -> None:
    from benchmarks.ceilings import BATCH, ready_batch

    files, entry = [file for file in sorted(folder.iterdir()) if _is_web_size(file)], load_catalog(None)[MODEL]
    precision, step = ready_batch(entry)

    def loop() -> float:
        began, steps = time.perf_counter(), count // BATCH // 6
        for _ in range(steps):
            step()
        return steps * BATCH / (time.perf_counter() - began)

    with fleet(MODEL, batch_size) as batches:
        step()
        before = loop()
        seconds, batch = timed(batches, linked(batches.site.folder / "in", files, count), task="embed", model=MODEL)
        ready = statistics.mean([before, after := loop()])
        print(f"{MODEL} ({precision}) on ready tensors: {before:.2f} pictures/s before, {after:.2f} after")
        rate = count / seconds
        print(f"a batch of {count} photos: {rate:.2f}/s, {rate / ready:.1%} of that; {stages(batch)}")

        batch = batches.start(batches.site.folder / "in", batches.site.folder / "again", task="embed", model=MODEL)
        batches.until(batch, lambda now: now["counts"]["succeeded"])
        waits = []
        for number in range(LIVE_JOBS):
            time.sleep(number / LIVE_JOBS)
            waits.append(batches.api.run(files[0], task="embed", model=MODEL)["timings"]["total"])
        assert batches.get(batch)["pending"], "the batch ended first"
        claimed = 2 * (batch_size or entry.batch_size) / ready
        print(f"a live job meanwhile: {statistics.median(waits):.2f} s median, {max(waits):.2f} s at worst")
        print(f"the two model batches that a worker has claimed take {claimed:.2f} s")


def tiny_pictures(folder: Path, count: int) -> Path:
    """Hard links, a thousand to a folder."""
    for number in range(count):
        path = folder / f"{number // 1000:04}" / f"picture-{number:07}.png"
        if number % 1000:
            path.hardlink_to(path.with_name(f"picture-{number // 1000 * 1000:07}.png"))
        else:
            path.parent.mkdir(parents=True)
            path.write_bytes(picture(size=(8, 8)))
    return folder


def cpu_seconds(pid: int) -> float:
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return sum(process.cpu_times().user + process.cpu_times().system for process in family)


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def scale(count: int) -> float:
    with fleet("blank") as batches:
        source = tiny_pictures(batches.site.folder / "in", count)
        roles = {
            "dispatcher": batches.dispatcher.pid,
            "Redis": batches.site.valkey.process.pid,
            "worker": batches.worker.pid,
        }
        seconds, batch = timed(batches, source, task="blank")
        used = ", ".join(f"{role} {cpu_seconds(pid):.0f}" for role, pid in roles.items())
        again, second = timed(batches, source, task="blank")
        assert batch["counts"]["succeeded"] == second["counts"]["reused"] == count
        peaks = ", ".join(f"{role} {peak_megabytes(roles[role]):.0f} MB" for role in ("dispatcher", "Redis"))
    print(
        f"{count:,} inputs: {seconds:.1f} s, and {again:.1f} s to find them done; peaks: {peaks}; CPU seconds: {used}"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["photos", "scale"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--count", type=int)
    parser.add_argument("--batch-size", type=int, help="the model's, for photos")
    options = parser.parse_args()
    if options.what == "photos":
        photos(options.folder, options.count or 630, options.batch_size)
    else:
        count = options.count or 1_000_000
        print(f"ratio {1 / scale(count // 10) * scale(count):.1f}")


if __name__ == "__main__":
    main()
