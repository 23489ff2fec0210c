"""Joins the files in `lua/` into one script, and describes a call to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgpack

from framequeue.schema.keys import OPERATOR
from framequeue.settings import Settings
from framequeue.state.encoding import FORMAT, IDEMPOTENCY_SECONDS, microseconds

LUA = Path(__file__).with_name("lua")
LIVE_PER_BULK = 9  # How much live work may go first before bulk work gets a turn.

# Only these are refused when Redis is full. The rest must go on, or nothing would ever be finished and freed.
ADMISSIONS = ("jobs.submit_jobs", "batches.create_batch", "memos.remember")

Reply = TypeVar("Reply")


class Operation(Generic[Reply]):
    """A call of MODULE.OPERATION with named arguments. `read` makes a typed reply of what the script returns."""

    def __init__(self, name: str, read: Callable[[Any], Reply], /, **arguments: Any) -> None:
        self.is_admission = name in ADMISSIONS
        self.encoded = [*name.split("."), msgpack.packb(arguments, use_bin_type=False)]
        self._read = read

    def decode(self, reply: bytes) -> Reply:
        return self._read(msgpack.unpackb(reply))


def as_is(reply: Any) -> Any:
    return reply


def optional(read: Callable[[Any], Reply]) -> Callable[[Any], Reply | None]:
    return lambda reply: None if reply is None else read(reply)


def each(read: Callable[[Any], Reply]) -> Callable[[Any], list[Reply]]:
    return lambda reply: list(map(read, reply))


def script_text(settings: Settings) -> str:
    constants = {"FORMAT": FORMAT, "IDEMPOTENCY_SECONDS": IDEMPOTENCY_SECONDS, "LIVE_PER_BULK": LIVE_PER_BULK}
    constants |= {"LEASE": microseconds(settings.lease_seconds), "BACKOFF": microseconds(settings.retry_seconds)}
    files = {file.stem: file.read_text(encoding="utf-8") for file in sorted(LUA.glob("*.lua"))}
    lines = [f"local {name} = {value!r}" for name, value in (constants | {"OPERATOR": OPERATOR}).items()]
    lines.append(files.pop("prelude"))
    lines += [f"function modules.{name}()\n{text}end" for name, text in files.items()]
    return "\n".join([*lines, "return run(unpack(ARGV))"])
