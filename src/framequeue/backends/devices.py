"""From a device's name to its backend."""

import os
import re
from collections.abc import Callable

from framequeue.backends.base import Backend
from framequeue.catalog import Entry
from framequeue.jobs.errors import SetupError
from framequeue.settings import Settings

VISIBLE = "CUDA_VISIBLE_DEVICES"


def open_backend(entry: Entry, settings: Settings, report: Callable[[str], None]) -> Backend:
    if entry.device == "cpu":
        from framequeue.backends.cpu.backend import CpuBackend

        return CpuBackend(entry, settings, report)
    if re.fullmatch(r"cuda(:[0-9]+)?", entry.device):
        pin_gpu(entry.device)
        from framequeue.backends.cuda.backend import CudaBackend

        return CudaBackend(entry, settings, report)
    raise SetupError(f"there is no backend for the device {entry.device!r}; use 'cpu', 'cuda' or 'cuda:N'")


def gpu_names() -> list[str]:
    """`cuda:0` and so on, for the GPUs that this process may use. Counting them does not start CUDA."""
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def pin_gpu(device: str) -> None:
    """Hides every other GPU from this process and its children, for which this one is then `cuda:0`."""
    import torch

    names, visible = gpu_names(), os.environ.get(VISIBLE)
    within = "" if visible is None else f" within {VISIBLE}={visible!r}"
    if not names:
        cause = f"torch finds no NVIDIA GPU{within}" if torch.version.cuda else "this build of torch lacks CUDA"
        raise SetupError(f"there is no backend for the device {device!r} on this host: {cause}")
    if device not in names and (device != "cuda" or len(names) > 1):
        fault = "could mean several GPUs" if device == "cuda" else "is missing"
        raise SetupError(f"the device {device!r} {fault}; the choices{within} are {', '.join(names)}")
    if len(names) == 1:
        return
    index = names.index(device)
    if visible is None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # As nvidia-smi numbers them.
    os.environ[VISIBLE] = str(index) if visible is None else visible.split(",")[index].strip()
    if torch.cuda.is_initialized() or len(gpu_names()) != 1:  # type: ignore[no-untyped-call]
        raise SetupError(f"CUDA started before {device!r} could be pinned; set {VISIBLE} to that GPU and use 'cuda'")
