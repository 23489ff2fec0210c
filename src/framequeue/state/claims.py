"""A worker's side of a job: claiming it, keeping its lease, and committing. See `claims.lua` and `attempts.lua`."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import orjson

from framequeue.schema.keys import OPERATOR
from framequeue.schema.workers import queue_of
from framequeue.state.connection import State
from framequeue.state.encoding import microseconds, new_token
from framequeue.state.script import Operation, as_is

Ending = Literal[
    "succeeded",  # The body is the outcome.
    "stored",  # The body is the key of a file that has the outcome. For each ending below, it is a failure.
    "failed",
    "retry",  # It backs off, and fails after the last try.
    "postponed",  # The service's store is unavailable. It backs off, and uses up no try.
    "suspected",  # The model crashed in a step with several jobs. It runs alone next.
    "crashed_decoder",
    "crashed_model",
    "released",  # It goes back to the queue, at no cost to it. There is no body.
]
# After a checkpoint: go on, share the worker with jobs that are due first, or stop because the batch has.
Advice = Literal["go", "share", "stop"]


class Claim(NamedTuple):
    id: str
    token: str
    cost: int
    task: str
    spec: str
    lane: str  # "live", "bulk", or the id of its batch.
    waited: float = 0  # Seconds since it was submitted.
    line: str = ""  # Where it waited, with the jobs of its lane and key that have the same origin.
    key: str = OPERATOR

    @property
    def live(self) -> bool:
        return self.lane == "live"

    @property
    def in_batch(self) -> bool:
        return self.lane not in ("live", "bulk")


class Claimed(NamedTuple):
    claims: list[Claim]
    room_needed: int  # For the next job; 0 when the queue is empty.
    asleep: list[str]  # The queues that have jobs left, and no wake-up waiting.


class Skipped(NamedTuple):
    """What a claim takes no jobs from."""

    lines: frozenset[str] = frozenset()
    keys: frozenset[str] = frozenset()


NONE_SKIPPED = Skipped()


class Outcome(NamedTuple):
    claim: Claim
    ending: Ending
    body: bytes = b""
    timings: Mapping[str, float] = {}


class Claimer:
    """Claims for one thread at a time. After an error, the next call returns the jobs that the failed one had taken."""

    def __init__(self, state: State, model: str, hardware: str | None = None) -> None:
        self._state = state
        self._identity = {"claimer": new_token(), "model": model, "hardware_queue": queue_of(model, hardware)}
        self._number, self._token = 1, new_token()  # They change only once a claim is known to have had jobs.
        self.in_doubt = False  # Whether the last claim had no reply.

    def claim(
        self, room: int, window: int, spare: int = 0, weights: str = "", skipped: Skipped = NONE_SKIPPED
    ) -> Claimed:
        """Takes jobs while their cost fits in `room`, of a `window` in all. Live jobs may also use `spare`.

        Weights other than those that the model's workers have announced get nothing.
        """
        call = self._identity | {"number": self._number, "token": self._token, "weights": weights}
        skips = {f"skipped_{kind}": dict.fromkeys(names, True) for kind, names in skipped._asdict().items()}
        operation = Operation("claims.claim", as_is, room=room, window=window, spare=spare, **call, **skips)
        self.in_doubt = True
        reply = self._state.run(operation)
        self.in_doubt = False
        claims = [Claim(token=self._token, **fields) for fields in reply["claims"]]
        if reply["used_up"]:
            self._number, self._token = self._number + 1, new_token()
        return Claimed(claims, reply["room_needed"], reply["asleep"])


def renew(claims: Sequence[Claim]) -> Operation[list[Claim]]:
    """Extends the leases. Returns the claims that no longer hold."""

    def read(held: list[bool]) -> list[Claim]:
        return [claim for claim, holds in zip(claims, held, strict=True) if not holds]

    return Operation("attempts.renew_leases", read, claims=[{"id": x.id, "token": x.token} for x in claims])


def commit(outcomes: Sequence[Outcome]) -> Operation[list[str]]:
    """Ends the attempts whose claims still hold. Returns the stored results that no job in Redis points to."""
    rows = [
        {"id": claim.id, "token": claim.token, "ending": ending, "body": body, "timings": orjson.dumps(timings)}
        for claim, ending, body, timings in outcomes
    ]
    return Operation("attempts.commit", list, outcomes=rows)


def sweep(calm_seconds: float = 0) -> Operation[list[str]]:
    """Expires, retries and requeues jobs. Returns the queues that need a wake-up.

    Lapsed leases count only once Redis has taken sweeps for `calm_seconds`, with no gap as long.
    """
    return Operation("attempts.sweep", list, calm=microseconds(calm_seconds))


def save_pieces(claim: Claim, results: dict[int, bytes], cost: int, timings: Mapping[str, float]) -> Operation[Advice]:
    saved = {"results": results, "timings": orjson.dumps(timings)}
    return Operation("claims.save_pieces", as_is, id=claim.id, token=claim.token, cost=cost, **saved)


def saved_pieces(state: State, id: str) -> tuple[dict[int, bytes], dict[str, float]]:
    """The results and timings that earlier attempts have left. They may be too large for one reply."""
    saved = dict(state.client.hscan_iter(f"fq:pieces:{id}", count=500))
    timings = orjson.loads(saved.pop(b"timings", b"{}"))
    return {int(part): result for part, result in saved.items()}, timings
