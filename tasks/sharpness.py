"""An example plug-in: how sharp is each picture, or the sharpest frame of each video?

FRAMEQUEUE_CATALOG=tasks/example.toml framequeue submit sharpness photo.jpg
"""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from framequeue.models import Backend, Model, Params, Request, sample_pictures


class SharpnessParams(Params):
    blurry_below: float = Field(5, ge=0)


class Sharpness(Model):
    tasks: ClassVar = {"sharpness": SharpnessParams}
    size = (256, 256)

    def load(self, backend: Backend) -> None:
        import torch  # Here, so that the API can check parameters without it.

        class EdgeStrength(torch.nn.Module):
            def forward(self, pixels: torch.Tensor) -> torch.Tensor:
                laplacian = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
                grey = pixels.float().mean(dim=3).unsqueeze(1)
                return torch.conv2d(grey, laplacian).square().mean(dim=(1, 2, 3)).sqrt()

        self.measure = backend.compile("edge filter", EdgeStrength, sample_pictures(self.size))

    def run(self, batch: list[Request]) -> list[dict[str, Any]]:
        inputs = [shown for request in batch for shown in request.media]
        strengths = iter(self.measure(np.concatenate([shown.pixels for shown in inputs])))
        results = []
        for request in batch:
            best = [max(next(strengths) for _ in shown.pixels) for shown in request.media]
            results.append({"sharpness": best, "blurry": [value < request.params.blurry_below for value in best]})
        return results
