"""From a device's name to its backend."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from framequeue.backends.base import Backend
from framequeue.backends.neuron.cores import VISIBLE_CORES, listed_cores
from framequeue.catalog import Entry
from framequeue.processes import python_command
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings

VISIBLE = "CUDA_VISIBLE_DEVICES"
GPU = r"cuda(:[0-9]+)?"
NEURON = r"neuron(:[0-9]{1,3}(-[0-9]{1,3})?)?"
CORES_PER_CHIP = 2
DEVICE_FILES = Path("/dev")


def open_backend(entry: Entry, settings: Settings, report: Callable[[str], None]) -> Backend:
    second = entry.second_device
    gpus = list(dict.fromkeys(x for x in (entry.device, second) if x and re.fullmatch(GPU, x)))
    if second not in (None, "cpu", *gpus):
        raise SetupError(f"model {entry.name}: second_device is 'cpu', 'cuda' or 'cuda:N', not {second!r}")
    if gpus:
        pin_gpu(*gpus)
    backend = _backend(entry, settings, report)
    backend.second_device = f"cuda:{gpus.index(second)}" if second in gpus else second or ("cuda:0" if gpus else "cpu")
    return backend


def _backend(entry: Entry, settings: Settings, report: Callable[[str], None]) -> Backend:
    if entry.device == "cpu":
        from framequeue.backends.cpu.backend import CpuBackend

        return CpuBackend(entry, settings, report)
    if re.fullmatch(GPU, entry.device):
        from framequeue.backends.cuda.backend import CudaBackend

        return CudaBackend(entry, settings, report)
    if re.fullmatch(NEURON, entry.device):
        pin_cores(entry.device)
        from framequeue.backends.neuron.backend import NeuronBackend

        return NeuronBackend(entry, settings, report)
    raise _unknown(entry.device)


def _unknown(device: str) -> SetupError:
    return SetupError(f"there is no backend for the device {device!r}; use cpu, cuda, cuda:N, neuron:N or neuron:A-B")


def each_device(device: str) -> list[str]:
    """The devices that a name stands for on this host: for `cuda`, every GPU. This process loads no runtime."""
    if device == "cpu":
        return [device]
    found = subprocess.run(python_command(__name__, device), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if found.returncode:
        raise SetupError(found.stderr.strip().rpartition("\n")[2] or f"looking for the device {device!r} crashed")
    return found.stdout.splitlines()[-1].split()


def _find(device: str) -> list[str]:
    if device == "cuda" and (names := gpu_names()):
        return names
    if re.fullmatch(GPU, device):
        pin_gpu(device)
    elif re.fullmatch(NEURON, device):
        pin_cores(device)
    else:
        raise _unknown(device)
    return [device]


def gpu_names() -> list[str]:
    """`cuda:0` and so on, for the GPUs that this process may use. Counting them does not start CUDA."""
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def pin_gpu(*devices: str) -> None:
    """Hides every other GPU from this process and its children, for which these are then `cuda:0` and so on."""
    import torch

    names, visible = gpu_names(), os.environ.get(VISIBLE)
    within = "" if visible is None else f" within {VISIBLE}={visible!r}"
    if not names:
        cause = f"torch finds no NVIDIA GPU{within}" if torch.version.cuda else "this build of torch lacks CUDA"
        raise SetupError(f"there is no backend for the device {devices[0]!r} on this host: {cause}")
    for device in devices:
        if device not in names and (device != "cuda" or len(names) > 1 or len(devices) > 1):
            fault = "could mean several GPUs" if device == "cuda" else "is missing"
            raise SetupError(f"the device {device!r} {fault}; the choices{within} are {', '.join(names)}")
    if len(names) == 1:
        return
    if visible is None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # As nvidia-smi numbers them.
    known_as = visible.split(",") if visible else range(len(names))
    os.environ[VISIBLE] = ",".join(str(known_as[names.index(device)]).strip() for device in devices)
    if torch.cuda.is_initialized() or len(gpu_names()) != len(devices):  # type: ignore[no-untyped-call]
        message = f"CUDA started before {devices[0]!r} could be pinned; set {VISIBLE} to that GPU and use 'cuda'"
        raise SetupError(message)


def pin_cores(device: str) -> None:
    """Hides every other NeuronCore. Plain `neuron` takes what the variable names, or else the first chip."""
    visible = os.environ.get(VISIBLE_CORES)
    within = f" within {VISIBLE_CORES}={visible!r}" if visible else ""
    chips = len(list(DEVICE_FILES.glob("neuron[0-9]*")))
    try:
        cores = listed_cores(visible) if visible else list(range(chips * CORES_PER_CHIP))
    except ValueError:
        raise SetupError(f"{VISIBLE_CORES}={visible!r} is not a list of cores, such as 0-1") from None
    if not cores:
        raise SetupError(f"there is no backend for the device {device!r} on this host: it has no /dev/neuron*{within}")
    if asked := device.partition(":")[2]:
        if not (places := listed_cores(asked)) or places[-1] >= len(cores):
            raise SetupError(f"the device {device!r} is missing; the cores{within} are neuron:0-{len(cores) - 1}")
        cores = [cores[place] for place in places]
    elif not visible:
        cores = cores[:CORES_PER_CHIP]
    in_a_row = len(cores) > 1 and cores == list(range(cores[0], cores[-1] + 1))
    os.environ[VISIBLE_CORES] = f"{cores[0]}-{cores[-1]}" if in_a_row else ",".join(map(str, cores))


if __name__ == "__main__":
    try:
        print(*_find(sys.argv[1]))
    except SetupError as error:
        sys.exit(str(error))
