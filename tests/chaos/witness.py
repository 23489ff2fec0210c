"""A stand-in model that writes down each run of a job, and gives every run a different result."""

import ctypes
import os
import secrets
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

from framequeue.models import Model, Params, Unfinished
from framequeue.schema.errors import TransientError

STEP_SECONDS = 0.1
EVERY_JOB = "all"


class Run(NamedTuple):
    id: str
    began: float
    worker: int
    model: int


class Journal:
    """The folder that the models share with whoever checks them."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._path = self.folder / "runs"
        self._runs, self._read_up_to = defaultdict(list), 0

    def note(self, name):
        id = secrets.token_hex(6)
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{name} {id} {time.time()} {os.getppid()} {os.getpid()}\n".encode())
        return id

    def runs(self, name):
        if self._path.exists() and self._path.stat().st_size > self._read_up_to:
            with self._path.open("rb") as file:
                file.seek(self._read_up_to)
                lines, newline, _ = file.read().rpartition(b"\n")
            self._read_up_to += len(lines + newline)
            for job, id, began, worker, model in map(str.split, lines.decode().splitlines()):
                self._runs[job].append(Run(id, float(began), int(worker), int(model)))
        return self._runs[name]

    def release(self, job_or_run):
        (self.folder / job_or_run).touch()

    def released(self, *names):
        return any((self.folder / name).exists() for name in (*names, EVERY_JOB))


class WitnessParams(Params):
    accepts: ClassVar = ("image", "text")

    name: str = "item"
    padding: int = 0
    hold: bool = False  # It runs until the job, or this run of it, is released.
    group: str = EVERY_JOB  # A name by which it is released with others.
    stumble: bool = False  # It meets a passing fault until it is released.
    segfault: bool = False


class Witness(Model):
    tasks: ClassVar = {"witness": WitnessParams}
    size = (2, 2)

    def load(self, backend):
        self.journal = Journal(os.environ["WITNESS_JOURNAL"])

    def prepare(self, request):
        params, (given,) = request.params, request.inputs
        stumbles = params.stumble and not self.journal.released(params.name)
        run = self.journal.note(params.name)
        if stumbles:
            raise TransientError("stumbled", "it has not been released")
        seen = given if isinstance(given, str) else given.pixels[0, 0, 0].tolist()
        result = {"run": run, "seen": seen, "padding": "x" * params.padding}
        return SimpleNamespace(params=params, names=(params.name, params.group, run), result=result)

    def run(self, batch):
        if any(item.params.segfault for item in batch):
            ctypes.string_at(0)
        if all(held := [x.params.hold and not self.journal.released(*x.names) for x in batch]):
            time.sleep(STEP_SECONDS)
        return [Unfinished() if is_held else item.result for item, is_held in zip(batch, held, strict=True)]
