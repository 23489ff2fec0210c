"""The child process in which the model stays resident."""

import logging
import math
import mmap
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from framequeue.backends.devices import open_backend
from framequeue.catalog import Entry
from framequeue.models import Frames, ImageIds, Request, Unfinished
from framequeue.models.fingerprint import code_digest, weights_digest
from framequeue.processes import collecting_seldom, release_freed_memory
from framequeue.sandbox.child import Report, answer_calls
from framequeue.sandbox.messages import FrameBlock
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from framequeue.workers.messages import Answer, LoadedModel, Work
from framequeue.workers.model_errors import model_fault
from framequeue.workers.result_encoding import encode_answer

log = logging.getLogger(__name__)


def _request(work: Work, memories: Iterator[BinaryIO]) -> Request:
    if any(isinstance(given, FrameBlock) for given in work.inputs):
        with next(memories) as memory:
            unread = np.frombuffer(mmap.mmap(memory.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    inputs: list[Frames | ImageIds | str] = []
    for given in work.inputs:
        if isinstance(given, FrameBlock):
            shape = (given.frames, given.size[1], given.size[0], 3)
            pixels, unread = unread[: math.prod(shape)], unread[math.prod(shape) :]
            inputs.append(Frames(given.kind, pixels.reshape(shape), given.times, given.span))
        else:
            inputs.append(given)
    return Request(work.task, work.params, inputs)


class ModelProcess:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._unfinished: dict[int, Any] = {}

    def load(self, files: list[BinaryIO], entry: Entry, settings: Settings) -> LoadedModel:
        try:
            self._backend = backend = open_backend(entry, settings, self._report)
            code = code_digest(entry)  # Before the load, during which its files may be edited.
            self._model = model = entry.import_class()(entry)
            with collecting_seldom():
                model.load(backend)
        except SetupError:
            raise
        except Exception as error:
            log.exception("%s failed to load", entry.name)
            raise SetupError(f"{entry.name} failed to load: {error!r}") from error
        release_freed_memory()
        facts = (
            {"image_size": model.size, "number_types": backend.precisions}
            | model.facts
            | ({"code": code} if code else {})
        )
        return LoadedModel(model.size, model.keeps_shape, model.resample, facts, weights_digest(entry, settings.cache))

    def run(self, files: list[BinaryIO], staying: list[int], joining: dict[int, Work]) -> dict[int, Answer]:
        """One step, for unfinished items and new ones, by key. `files` has the pixels of each new one that has any."""
        memories = iter(files)
        answers: dict[int, Answer] = {}
        items = {key: self._unfinished[key] for key in staying}
        for key, work in joining.items():
            request = _request(work, memories)
            try:
                items[key] = self._model.prepare(request)
            except Exception as error:
                answers[key] = model_fault(error)
        if items:
            answers.update(zip(items, self._run(list(items.values())), strict=True))
        self._unfinished = {key: item for key, item in items.items() if isinstance(answers[key], Unfinished)}
        return answers

    def _run(self, items: list[Any]) -> list[Answer]:
        try:
            results = self._model.run(items)
            if len(results) != len(items):
                raise ValueError(f"`run` gave {len(results)} results for {len(items)} items")
            return [encode_answer(result, self._model.facts.get("embedding_size")) for result in results]
        except Exception as error:
            self._backend.check_health()
            if len(items) == 1:
                return [model_fault(error)]
        # Halve the step until the item at fault stands alone.
        self._report("running")
        middle = len(items) // 2
        return self._run(items[:middle]) + self._run(items[middle:])


if __name__ == "__main__":
    answer_calls(ModelProcess)
