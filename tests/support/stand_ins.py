"""Models with no weights, for testing and timing the queue itself."""

import ctypes
import os
import time
from pathlib import Path
from typing import ClassVar

from framequeue.models import Frames, JobError, Model, Params


class AnyInput(Params):
    accepts: ClassVar = ("image", "video", "text")


class Nothing(Model):
    tasks: ClassVar = {"nothing": AnyInput}

    def run(self, batch):
        return [{} for _ in batch]


class EchoParams(AnyInput):
    gate: str | None = None  # Runs until this file exists.
    misbehave: str | None = None
    padding: int = 0


class Echo(Model):
    """Tells what it was shown, and in what company."""

    tasks: ClassVar = {"echo": EchoParams}
    size = (32, 16)

    def load(self, backend):
        self.backend = backend
        if self.entry.options.get("broken"):
            raise RuntimeError("the weights are bad")

    def prepare(self, request):
        if request.params.misbehave == "prepare":
            raise JobError("not_for_me", "refused in prepare")
        return request

    def run(self, batch):
        for request in batch:
            if request.params.gate:
                Path(request.params.gate + ".entered").touch()
                while not Path(request.params.gate).exists():
                    self.backend.report("running")
                    time.sleep(0.01)
            match request.params.misbehave:
                case "raise":
                    raise ValueError("raised in run")
                case "segfault":
                    ctypes.string_at(0)
                case "hang":
                    ctypes.PyDLL(None).sleep(600)  # Holds the GIL.
        return [self.describe(request, len(batch)) for request in batch]

    def describe(self, request, company):
        seen = [x.pixels.mean(axis=(1, 2)).round() if isinstance(x, Frames) else x for x in request.inputs]
        return {"seen": seen, "batch": company, "pid": os.getpid(), "padding": "x" * request.params.padding}
