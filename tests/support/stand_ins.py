"""Models with no weights, for testing and timing the queue itself."""

import ctypes
import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

from framequeue.models import Frames, JobError, Model, Params, Unfinished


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


class Typist(Model):
    """Gives a word of its text at each step, and holds back the last until the job's gate opens."""

    tasks: ClassVar = {"type": EchoParams}

    def prepare(self, request):
        words = request.inputs[0].split() if isinstance(request.inputs[0], str) else [str(request.media[0].span)]
        # A segment takes fewer steps the later it is, so that they finish out of order.
        delay = 40 - 10 * int(request.media[0].span[0]) if request.media else 0
        return SimpleNamespace(params=request.params, words=words, typed=-delay)

    def run(self, batch):
        time.sleep(0.01)
        return [self.step(item, len(batch)) for item in batch]

    def step(self, item, company):
        if item.params.misbehave == "segfault" and item.typed == 2:
            ctypes.string_at(0)
        if item.params.misbehave == "refuse":
            return JobError("not_for_me", "refused in a step")
        if item.typed + 1 < len(item.words) or not item.params.gate or Path(item.params.gate).exists():
            item.typed += 1
        text = " ".join(item.words[: max(item.typed, 0)])
        return {"text": text, "batch": company} if item.typed == len(item.words) else Unfinished(text)
