"""The child process in which the model stays resident."""

import logging
import mmap
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import orjson

from framequeue.backends.devices import open_backend
from framequeue.catalog import Entry
from framequeue.jobs.errors import JobError, SetupError
from framequeue.models import Frames, Request
from framequeue.settings import Settings
from framequeue.workers.child import Report, answer_calls
from framequeue.workers.faults import model_fault
from framequeue.workers.pieces import Loaded, Shown, Work

log = logging.getLogger(__name__)

Answer = bytes | JobError


def _encode(result: Any) -> bytes:
    if not isinstance(result, dict):
        raise TypeError(f"`run` must give a dict for each item, not a {type(result).__name__}")
    # orjson takes contiguous arrays itself, and hands the others to `default`.
    return orjson.dumps(result, default=lambda array: array.tolist(), option=orjson.OPT_SERIALIZE_NUMPY)


class Host:
    def __init__(self, report: Report) -> None:
        self._report = report

    def load(self, files: list[BinaryIO], entry: Entry, settings: Settings) -> Loaded:
        try:
            backend = open_backend(entry, settings, self._report)
            self._model = model = entry.import_class()(entry)
            model.load(backend)
        except SetupError:
            raise
        except Exception as error:
            log.exception("%s failed to load", entry.name)
            raise SetupError(f"{entry.name} failed to load: {error!r}") from error
        facts = {"image_size": model.size, "number_types": backend.precisions} | model.facts
        return Loaded(model.size, model.resample, facts)

    def run(self, files: list[BinaryIO], batch: list[Work]) -> list[Answer]:
        """`files` has the pixels of each item that has any."""
        memories = iter(files)
        answers: dict[int, Answer] = {}
        prepared = {}
        for index, work in enumerate(batch):
            request = self._request(work, memories)
            try:
                prepared[index] = self._model.prepare(request)
            except Exception as error:
                answers[index] = model_fault(error)
        if prepared:
            answers.update(zip(prepared, self._run(list(prepared.values())), strict=True))
        return [answers[index] for index in range(len(batch))]

    def _run(self, items: list[Any]) -> list[Answer]:
        try:
            results = self._model.run(items)
            if len(results) != len(items):
                raise ValueError(f"`run` gave {len(results)} results for {len(items)} items")
            return [_encode(result) for result in results]
        except Exception as error:
            if len(items) == 1:
                return [model_fault(error)]
        # Halve the batch until the item at fault stands alone.
        self._report("running")
        middle = len(items) // 2
        return self._run(items[:middle]) + self._run(items[middle:])

    def _request(self, work: Work, memories: Iterator[BinaryIO]) -> Request:
        if any(isinstance(given, Shown) for given in work.inputs):
            with next(memories) as memory:
                mapped = mmap.mmap(memory.fileno(), 0, access=mmap.ACCESS_READ)
            width, height = self._model.size
            pixels = np.frombuffer(mapped, np.uint8).reshape(-1, height, width, 3)
        inputs: list[Frames | str] = []
        for given in work.inputs:
            if isinstance(given, Shown):
                inputs.append(Frames(given.kind, pixels[: given.frames], given.times))
                pixels = pixels[given.frames :]
            else:
                inputs.append(given)
        return Request(work.task, work.params, inputs)


if __name__ == "__main__":
    answer_calls(Host)
