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
        # Weights that were copied in inference mode could be used in that mode only.
        with torch.inference_mode(False), torch.no_grad():
            try:
                if self._offload:
                    self._move(self.device)
                yield
            finally:
                if self._offload:
                    self._move("cpu")
                    torch.cuda.empty_cache()

    def _move(self, device: str) -> None:
        self._modules.to(device)
