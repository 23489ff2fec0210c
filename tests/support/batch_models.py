"""Stand-in models for batches."""

import os
import time
from pathlib import Path
from typing import ClassVar

import numpy as np

from framequeue.models import Model, Params


class ColourParams(Params):
    accepts: ClassVar = ("image", "video", "text")

    seconds: float = 0  # For each request.
    log: str | None = None  # A file that gets a line for each request.
    gate: str | None = None  # Runs once this file exists.


class Colours(Model):
    """Embeds a picture as its mean colour, and a text such as "255 0 0" as that colour."""

    tasks: ClassVar = {"embed": ColourParams, "describe": ColourParams}
    size = (8, 8)

    def run(self, batch):
        return [self.answer(request) for request in batch]

    def answer(self, request):
        params, (given,) = request.params, request.inputs
        is_text = isinstance(given, str)
        colour = np.array(given.split(), float) if is_text else given.pixels.mean(axis=(0, 1, 2)).round()
        if params.log:
            with Path(params.log).open("a") as log:
                print(*colour.astype(int), file=log)
        while params.gate and not Path(params.gate).exists():
            time.sleep(0.01)
        time.sleep(params.seconds)
        if request.task == "embed" and not colour.any():
            return {"embeddings": [colour], "warnings": ["it is black"]}
        if request.task == "embed":
            return {"embeddings": [colour / np.linalg.norm(colour)]}
        return {"text": f"<b>{colour.astype(int).tolist()}</b>", "colour": colour.astype(int), "pid": os.getpid()}


class Blank(Model):
    tasks: ClassVar = {"blank": Params}
    size = (8, 8)

    def run(self, batch):
        return [{} for _ in batch]
