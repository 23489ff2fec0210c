"""A model on a GPU whose context breaks once. The check is the CUDA backend's own, and only the driver is made up."""

import os
from pathlib import Path
from types import SimpleNamespace

from stand_ins import Echo


class BreaksItsContext(Echo):
    broken = False

    def load(self, backend):
        import torch

        from framequeue.backends.cuda.backend import CudaBackend

        super().load(backend)
        torch.cuda.synchronize = self.call_the_driver
        backend.check_health = lambda: CudaBackend.check_health(SimpleNamespace(device="cuda:0", _entry=self.entry))

    def call_the_driver(self, device=None):
        if self.broken:  # From now on, in this process.
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def run(self, batch):
        if not (noted := Path(self.entry.home, "broke")).exists():
            noted.write_text(str(os.getpid()))
            self.broken = True
        self.call_the_driver()
        return super().run(batch)
