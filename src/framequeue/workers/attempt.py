"""One claimed job on its way through a worker."""

import threading
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import BinaryIO

import orjson

from framequeue.jobs.media import MediaInfo
from framequeue.models import Params
from framequeue.store.records import Claim
from framequeue.store.results import take_pictures
from framequeue.tasks.submission import Spec
from framequeue.workers.pieces import Given, Segment, Shown, Work


@dataclass(eq=False)
class Attempt:
    claim: Claim
    spec: Spec
    params: Params
    media: list[MediaInfo] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    results: dict[int, bytes] = field(default_factory=dict)  # By `Piece.part`.
    timings: dict[str, float] = field(default_factory=dict)
    ended: bool = False
    began: float = field(default_factory=time.monotonic)
    opening_seconds: float = 0  # In fetching and decoding, up to its first piece.
    unsaved: set[int] = field(default_factory=set)  # The parts that are on their way to a checkpoint.
    giving_way: bool = False  # It starts no more segments, and goes back to the queue.

    @property
    def resumable(self) -> bool:
        """Only a batch's input is known to be the same file at the next attempt."""
        return bool(self.params.segment_seconds) and self.claim.in_batch

    @property
    def complete(self) -> bool:
        return len(self.results) > len(self.segments)

    def spent(self, stage: str, seconds: float) -> None:
        self.timings[stage] = round(self.timings.get(stage, 0) + seconds, 6)

    def outcome(self) -> tuple[bytes, list[bytes]]:
        """The job's `result` and `media`, as a JSON object, and the pictures whose addresses it has."""
        results = [self.results[part] for part in range(len(self.segments) + 1)]
        pictures: list[bytes] = []
        if not (self.params.inlines_pictures or self.claim.in_batch):  # A batch's jobs go, and their files with them.
            results = [take_pictures(self.claim.id, result, pictures) for result in results]
        result, *parts = map(orjson.loads, results)
        if parts:
            result["segments"] = [x._asdict() | part for x, part in zip(self.segments, parts, strict=True)]
        media = [vars(info) for info in self.media]
        return orjson.dumps({"result": self.params.finish(result), "media": media}), pictures


@dataclass(eq=False)
class Piece:
    """What the model takes at once: all of a job's inputs, or one segment of its video."""

    attempt: Attempt
    inputs: list[Given]
    memory: BinaryIO | None = None
    done: threading.Event | None = None  # For a decoder that must not run far ahead of the model.
    part: int = 0  # 0 for the whole job; its segments count from 1.

    @property
    def rows(self) -> int:
        return sum(given.frames if isinstance(given, Shown) else 1 for given in self.inputs)

    @cached_property
    def places(self) -> int:
        return self.attempt.params.batch_places(self.rows)

    @property
    def work(self) -> Work:
        return Work(self.attempt.claim.task, self.attempt.params, self.inputs)

    def release(self) -> None:
        if self.memory:
            self.memory.close()
        if self.done:
            self.done.set()
