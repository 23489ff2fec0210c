"""Modules that live on a device, or only visit it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Placement:
    def __init__(self, modules: list[torch.nn.Module], device: str, offload: bool) -> None:
        self.device = device
        self._modules = torch.nn.ModuleList(modules)
        self._offload = offload
        if not offload:
            self._move(device)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Offloaded modules are put back whatever happens, a move that fails half way included."""
        try:
            if self._offload:
                self._move(self.device)
            with torch.inference_mode():
                yield
        finally:
            if self._offload:
                self._move("cpu")
                torch.cuda.empty_cache()

    @torch.inference_mode(False)  # Or the weights' copies could be used in that mode only.
    def _move(self, device: str) -> None:
        self._modules.to(device)
