"""From a device's name to its backend."""

import os
import re
from collections.abc import Callable

from framequeue.backends.base import Backend
from framequeue.catalog import Entry
from framequeue.jobs.errors import SetupError
from framequeue.settings import Settings

VISIBLE = "CUDA_VISIBLE_DEVICES"
GPU = r"cuda(:[0-9]+)?"


def open_backend(entry: Entry, settings: Settings, report: Callable[[str], None]) -> Backend:
    second = entry.second_device
    gpus = list(dict.fromkeys(x for x in (entry.device, second) if x and re.fullmatch(GPU, x)))
    if second not in (None, "cpu", *gpus):
        raise SetupError(f"model {entry.name}: second_device is 'cpu', 'cuda' or 'cuda:N', not {second!r}")
    if gpus:
        pin_gpu(*gpus)
    backend = _backend(entry, settings, report)
    backend.second_device = f"cuda:{gpus.index(second)}" if second in gpus else second or backend.device
    return backend


def _backend(entry: Entry, settings: Settings, report: Callable[[str], None]) -> Backend:
    if entry.device == "cpu":
        from framequeue.backends.cpu.backend import CpuBackend

        return CpuBackend(entry, settings, report)
    if re.fullmatch(GPU, entry.device):
        from framequeue.backends.cuda.backend import CudaBackend

        return CudaBackend(entry, settings, report)
    raise SetupError(f"there is no backend for the device {entry.device!r}; use 'cpu', 'cuda' or 'cuda:N'")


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
