"""How times, failures and names are stored."""

import secrets
from datetime import UTC, datetime

import orjson

from framequeue.schema.errors import JobError
from framequeue.schema.keys import OPERATOR

FORMAT = 1  # Of every record.
IDEMPOTENCY_SECONDS = 86_400


def check_format(what: str, version: int) -> None:
    if version > FORMAT:
        raise JobError("newer_format", f"{what} was made by a newer framequeue; upgrade this one")


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def as_datetime(microseconds: float) -> datetime:
    return datetime.fromtimestamp(microseconds / 1e6, UTC)


def encode_failure(error: JobError) -> bytes:
    return orjson.dumps({"code": str(error.code), "message": error.message.encode(errors="replace").decode()})


def new_token() -> str:
    """Names a claim or a call, so that the script knows it when it comes again after a lost reply."""
    return secrets.token_hex(8)


def for_key(key: str, name: str | None) -> str:
    """Keeps apart the names, such as idempotency keys, of different keys. No header can hold the line break."""
    if not name:
        return ""
    return name if key == OPERATOR else f"{key}\n{name}"
