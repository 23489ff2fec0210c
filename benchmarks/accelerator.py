"""Checks a GPU or Neuron host against fp32, and measures it. It needs no Redis, Celery or FastAPI.

Run with `python -m benchmarks.accelerator`. It ends with code 1 if the vectors disagree with fp32.
"""

import argparse
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.accelerator_mistral import both_logits
from benchmarks.accelerator_plain import Plain, decode
from benchmarks.accelerator_worker import QueuelessWorker
from framequeue.backends.agreement import agreement
from framequeue.backends.cpu.machine import cores
from framequeue.backends.cuda.tuning import device_rate
from framequeue.backends.devices import open_backend, pin_cores, pin_gpu
from framequeue.catalog import Entry, load_catalog
from framequeue.models import Frames, Request, sample_pictures
from framequeue.models.matching import EmbedParams
from framequeue.models.weights import checkpoint_folder
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from tests.models.siglip.random_checkpoint import write_random_checkpoint

CATALOGS = Path(__file__).parents[1] / "tasks"
GPU = "cuda:0"  # Once it is pinned.
ONE_MEGAPIXEL = (1152, 864)
MEAN_COSINE, WORST_COSINE = 0.998, 0.99  # What real inputs are held to.
ROUNDS = 3
READY = "framequeue: ready tensors"
NO_QUEUE, WORKER = "JPEGs, decoder processes and model process", "JPEGs, a whole worker draining its queue"
PLAIN_LOOPS = {
    "ready tensors": Plain.ready_tensors,
    "JPEGs, a server loop in one thread": Plain.one_thread,
    "JPEGs, a server loop with decoding threads": Plain.decoding_threads,
    "JPEGs, an offline DataLoader": Plain.data_loader,
}


def made_up_jpegs() -> list[bytes]:
    jpegs = []
    for pixels in sample_pictures(ONE_MEGAPIXEL, 16):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        jpegs.append(file.getvalue())
    return jpegs


def measure(name: str, loop: Iterator[int], seconds: float) -> float:
    """The median rate of several rounds, after one more that warms up and uses whatever was prepared ahead."""
    next(loop)
    rates = []
    for _ in range(1 + ROUNDS):
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            count += next(loop)
        rates.append(count / elapsed)
    rate = statistics.median(rates := rates[1:])
    print(f"{name:60}{rate:6.0f} pictures/s ({min(rates):.0f} to {max(rates):.0f})")
    return rate


def check(name: str, vectors: list, expected: np.ndarray) -> bool:
    cosines = agreement(np.array(vectors), expected)
    agrees = bool(cosines.mean() >= MEAN_COSINE and cosines.min() >= WORST_COSINE)
    print(f"{name}: cosine {cosines.mean():.5f} mean, {cosines.min():.5f} worst: {'ok' if agrees else 'WRONG'}")
    return agrees


def on_neuron(entry: Entry) -> bool:
    return entry.device == "neuron"


def torch_device(entry: Entry) -> str:
    """For plain transformers, which cannot use a Neuron chip."""
    return "cpu" if on_neuron(entry) else GPU


def gpu_ceiling(model, backend, seconds: float) -> float:
    print(f"  holding {torch.cuda.memory_reserved() / 1e9:.1f} GB")
    for tower, trials in backend.trials.items():
        for x in trials:
            print(
                f"  {tower:15}{x.engine:23}{x.rows_per_second:6.0f} rows/s, cosine {x.mean_cosine:.5f} mean, "
                f"{x.worst_cosine:.5f} worst, {x.alone_cosine:.6f} alone",
                "(chosen)" * (x.engine == backend.precisions[tower]),
            )
    device_rate(model._see, seconds)  # A card slows down as it reaches its power limit.
    ceiling = device_rate(model._see, ROUNDS * seconds)
    print(f"{READY:60}{ceiling:6.0f} pictures/s")
    return ceiling


def model_alone(entry: Entry, jpegs: list[bytes], expected: np.ndarray, seconds: float) -> tuple[bool, float]:
    began = time.perf_counter()
    model = entry.import_class()(entry)
    model.load(backend := open_backend(entry, Settings(), lambda step: None))
    print(f"loaded in {time.perf_counter() - began:.0f} s as {backend.precisions}")
    shown = [np.array(decode(jpeg).resize(model.size, Image.Resampling[model.resample.upper()])) for jpeg in jpegs]
    jobs = [model.prepare(Request("embed", EmbedParams(), [Frames("image", x[np.newaxis], None)])) for x in shown]
    agrees = check("the model against fp32", [result["embeddings"][0] for result in model.run(jobs)], expected)
    if on_neuron(entry):  # Its graphs take their rows from the host, so enough passes to keep every core fed.
        rows = shown[:1] * (8 * backend.cores * model._see.buckets.largest)
        ceiling = measure(READY, (len(model._see(x)) for x in repeat(rows)), seconds)
    else:
        ceiling = gpu_ceiling(model, backend, seconds)
    batch = (jobs * entry.batch_size)[: entry.batch_size]
    measure("framequeue: Model.run, from pixels on the host", (len(model.run(x)) for x in repeat(batch)), seconds)
    measure("framequeue: Model.run, a picture at a time", (len(model.run(x)) for x in repeat(jobs[:1])), seconds / 4)
    return agrees, ceiling


def from_jpegs(
    entry: Entry, jpegs: list[bytes], expected: np.ndarray, seconds: float, service: bool
) -> tuple[bool, dict[str, float]]:
    if not (find_spec("av") and find_spec("pillow_heif")):
        print("Install framequeue[media] to measure from the bytes of JPEGs too.")
        return True, {}
    with closing(QueuelessWorker(entry, Settings())) as worker:
        print("the model's process chose", worker.loaded.facts["number_types"])
        agrees = check("from JPEGs against fp32", worker.vectors(jpegs), expected)
        with closing(worker.serve(jpegs)) as loop:
            rates = {NO_QUEUE: measure(f"framequeue: {NO_QUEUE}", loop, seconds)}
    if service:
        from benchmarks.accelerator_service import backlog_rate

        rates[WORKER] = backlog_rate(entry, jpegs, count=round(rates[NO_QUEUE] * seconds * (1 + ROUNDS)))
        print(f"{f'framequeue: {WORKER}':60}{rates[WORKER]:6.0f} pictures/s")
    return agrees, rates


def benchmark(entry: Entry, jpegs: list[bytes], seconds: float, service: bool) -> bool:
    folder = checkpoint_folder(entry, print)
    torch.backends.cudnn.allow_tf32 = False
    expected = Plain(folder, torch.float32, torch_device(entry)).vectors([decode(jpeg) for jpeg in jpegs])
    # Other processes go first: once this one has taken a NeuronCore, it keeps it.
    agrees, rates = from_jpegs(entry, jpegs, expected, seconds, service)
    agrees_alone, ceiling = model_alone(entry, jpegs, expected, seconds)
    for name, rate in rates.items():
        print(f"{name}: {rate / ceiling:.0%} of the rate on ready tensors")
    if on_neuron(entry):
        agrees &= check("a small Mistral in int8 against fp32", *both_logits(entry))
    elif rates:
        plain = Plain(folder, torch.float16, GPU)
        for name, start in PLAIN_LOOPS.items():
            with closing(start(plain, jpegs)) as loop:
                theirs = measure(f"plain fp16: {name}", loop, seconds)
            print(f"  framequeue from JPEGs is {rates[NO_QUEUE] / theirs:.2f} times that")
    return agrees and agrees_alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda", help="cuda, cuda:N on a host with several GPUs, neuron or neuron:A-B"
    )
    parser.add_argument("--model", help="a SigLIP model of the catalog; by default so400m's shape with random weights")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs, of which 64 are used; by default made-up ones")
    parser.add_argument("--seconds", type=float, default=2, help="the length of each timed round")
    parser.add_argument("--fp8", action="store_true", help="try FP8, even if the catalog does not ask for it")
    parser.add_argument("--service", action="store_true", help="also time a whole worker; needs the full install")
    options = parser.parse_args()
    neuron = options.device.startswith("neuron")
    catalog = load_catalog(Settings().catalog or CATALOGS / ("neuron.toml" if neuron else "gpu.toml"))
    if options.model and options.model not in catalog:
        parser.error(f"there is no model {options.model!r}; there are {', '.join(catalog)}")
    photos = sorted(options.photos.glob("*.[jJ][pP]*[gG]"))[:64] if options.photos else []
    if options.photos and not photos:
        parser.error(f"there are no JPEGs in {options.photos}")
    entry = catalog[options.model or "siglip-so400m"].model_copy(update={"device": "neuron" if neuron else GPU})
    if neuron:
        pin_cores(options.device)
        hardware = f"{open_backend(entry, Settings(), print).cores} NeuronCores"
    else:
        pin_gpu(options.device)
        hardware = torch.cuda.get_device_name()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    jpegs = [photo.read_bytes() for photo in photos] or made_up_jpegs()
    print(f"{hardware}, {cores()} cores, torch {torch.__version__}, ", end="")
    print(f"transformers {transformers.__version__}; JPEGs of {statistics.mean(map(len, jpegs)) / 1e3:.0f} kB")
    if options.fp8:
        entry = entry.model_copy(update={"options": entry.options | {"fp8": True}})
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            print("RANDOM weights in the shape of so400m; --model checks real ones")
            write_random_checkpoint(Path(folder), torch_device(entry))
            entry = entry.model_copy(update={"source": folder})
        sys.exit(0 if benchmark(entry, jpegs, options.seconds, options.service) else 1)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
