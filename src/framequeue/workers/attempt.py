"""One claimed job on its way through a worker, and who may change each part of it."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import BinaryIO, NamedTuple

import orjson

from framequeue.models import Params
from framequeue.sandbox.messages import FrameBlock
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.media import MediaInfo, Segment
from framequeue.schema.request import Spec
from framequeue.state.claims import Claim, Ending
from framequeue.state.encoding import encode_failure
from framequeue.storage.driver import StoreUnavailable
from framequeue.storage.results import take_pictures
from framequeue.workers.messages import ModelInput, Work


class Timings:
    """Seconds by stage. Any thread may add to them."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._lock = threading.Lock()

    def add(self, **seconds: float) -> None:
        with self._lock:
            for stage, more in seconds.items():
                self._seconds[stage] = round(self._seconds.get(stage, 0) + more, 6)

    def totals(self) -> dict[str, float]:
        with self._lock:
            return dict(self._seconds)


@dataclass(eq=False)
class Attempt:
    claim: Claim
    spec: Spec
    params: Params
    began: float = field(default_factory=time.monotonic)
    timings: Timings = field(default_factory=Timings)
    ended: bool = False  # Only `Room` sets it. The others read it, to stop work that nobody needs.


class Saved(NamedTuple):
    """What earlier attempts have left."""

    results: dict[int, bytes]  # By `Piece.part`.
    cuts: list[float] | None


@dataclass(frozen=True, eq=False)
class Assembly:
    """A job's result as it comes together. The reader makes it, and after that only the step loop adds to `results`."""

    attempt: Attempt
    media: list[MediaInfo]
    segments: Sequence[Segment] = ()
    results: dict[int, bytes] = field(default_factory=dict)  # By `Piece.part`.
    opening_seconds: float = 0  # In fetching and decoding, up to its first piece, as another attempt would have to.
    cuts: list[float] | None = None  # If its segments are shots.

    @property
    def complete(self) -> bool:
        return len(self.results) > len(self.segments)

    def outcome(self) -> tuple[bytes, list[bytes]]:
        """The job's `result` and `media`, as a JSON object, and the pictures whose addresses it has."""
        claim, params = self.attempt.claim, self.attempt.params
        results = [self.results[part] for part in range(len(self.segments) + 1)]
        pictures: list[bytes] = []
        if not (params.inlines_pictures or claim.in_batch):  # A batch's jobs go, and their files with them.
            results = [take_pictures(claim.id, result, pictures) for result in results]
        result, *parts = map(orjson.loads, results)
        if parts:
            result["segments"] = [x._asdict() | part for x, part in zip(self.segments, parts, strict=True)]
        return orjson.dumps({"result": params.finish(result), "media": [vars(info) for info in self.media]}), pictures


@dataclass(eq=False)
class Piece:
    """What the model takes at once: all of a job's inputs, or one segment of its video."""

    assembly: Assembly
    inputs: list[ModelInput]
    memory: BinaryIO | None = None
    done: threading.Event | None = None  # For a decoder that must not run far ahead of the model.
    part: int = 0  # 0 for the whole job; its segments count from 1.

    @property
    def attempt(self) -> Attempt:
        return self.assembly.attempt

    @cached_property
    def places(self) -> int:
        return self.attempt.params.batch_places(count_rows(self.inputs))

    @property
    def work(self) -> Work:
        return Work(self.attempt.claim.task, self.attempt.params, self.inputs)

    def release(self) -> None:
        if self.memory:
            self.memory.close()
        if self.done:
            self.done.set()


class Conclusion(NamedTuple):
    """How an attempt ends."""

    attempt: Attempt
    ending: Ending
    body: bytes = b""
    assembly: Assembly | None = None  # If it has succeeded, the committer makes the body from this.

    @classmethod
    def succeeded(cls, assembly: Assembly) -> "Conclusion":
        return cls(assembly.attempt, "succeeded", assembly=assembly)

    @classmethod
    def failed(cls, attempt: Attempt, error: JobError) -> "Conclusion":
        ending: Ending = "retry" if isinstance(error, TransientError) else "failed"
        return cls(attempt, "postponed" if isinstance(error, StoreUnavailable) else ending, encode_failure(error))


def count_rows(inputs: list[ModelInput]) -> int:
    return sum(given.frames if isinstance(given, FrameBlock) else 1 for given in inputs)
