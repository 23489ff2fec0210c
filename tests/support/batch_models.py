"""Stand-in models for batches."""

import os
import time
from pathlib import Path
from typing import ClassVar

import numpy as np

from framequeue.models import Model, Params

NOT_A_NUMBER, TOO_LONG, TOO_LARGE, NOT_UNIT = ([shade] * 3 for shade in (201, 202, 203, 204))
ODD_VECTORS = {
    tuple(NOT_A_NUMBER): [1.0, float("nan"), 0.0],
    tuple(TOO_LONG): [0.5] * 4,
    tuple(TOO_LARGE): [1e200, 0.0, 0.0],
    tuple(NOT_UNIT): [2568.0, 2568.0, 0.0],
}


class ColourParams(Params):
    accepts: ClassVar = ("image", "video", "text")

    seconds: float = 0  # For each request.
    log: str | None = None  # A file that gets a line for each request.
    gate: str | None = None  # Runs once this file exists.
    padding: int = 0  # Characters more in each result.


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
        if request.task == "embed" and tuple(colour) in ODD_VECTORS:
            return {"embeddings": [ODD_VECTORS[tuple(colour)]]}
        if request.task == "embed" and not colour.any():
            return {"embeddings": [colour], "warnings": ["it is black"]}
        if request.task == "embed":
            return {"embeddings": [colour / np.linalg.norm(colour)]}
        text = f"<b>{colour.astype(int).tolist()}</b>" + " " * params.padding
        return {"text": text, "colour": colour.astype(int), "pid": os.getpid()}


class Blank(Model):
    tasks: ClassVar = {"blank": Params}
    size = (8, 8)

    def run(self, batch):
        return [{} for _ in batch]
