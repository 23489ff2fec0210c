"""Bodies that are read whole. Their size, depth and number of values are bounded, and so is what they unpack to."""

import re
from collections.abc import Sized
from typing import Any, TypeVar

import msgpack
from fastapi import Request
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from framequeue.api.parsing.incoming_files import read_body
from framequeue.schema.errors import JobError

MAX_JSON_BYTES = 64 * 2**20
MAX_DEPTH = 64
MAX_JSON_VALUES = 2**20  # No job that fits in a record has more.
MAX_MSGPACK_VALUES = 2**14
NOT_MARKS = bytes(range(256)).translate(None, b"[{,")
TOO_DEEP = f"arrays and objects may be nested {MAX_DEPTH} deep"

Container = TypeVar("Container", bound=Sized)


async def read_json(request: Request, limit: int) -> Any:
    return parse_json("the body", as_text("the body", await read_body(request, limit)))


def as_text(name: str, data: bytes | bytearray) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise JobError("malformed_request", f"{name} is not UTF-8 text; a file goes in a form, as `file`") from error


def parse_json(name: str, text: str) -> Any:
    # Counted before parsing, since three bytes of `[],` become eighty of memory. Marks inside strings count too.
    marks = text.encode().translate(None, NOT_MARKS)
    if len(marks) > MAX_JSON_VALUES:
        raise JobError("too_large", f"{name} may have {MAX_JSON_VALUES} JSON values")
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise JobError("too_large", TOO_DEEP) from error
        raise JobError("malformed_request", f"{name} is not JSON: {error}") from error
    if len(marks) - marks.count(b",") > MAX_DEPTH:
        _check_depth(value)
    return value


async def read_msgpack(request: Request, limit: int) -> Any:
    too_many = JobError("too_large", f"the body may have {MAX_MSGPACK_VALUES} msgpack values")
    values = 0

    def count(container: Container) -> Container:
        nonlocal values
        if (values := values + 1 + len(container)) > MAX_MSGPACK_VALUES:
            raise too_many
        return container

    lengths = {"max_array_len": MAX_MSGPACK_VALUES, "max_map_len": MAX_MSGPACK_VALUES}
    try:
        value = msgpack.unpackb(await read_body(request, limit), list_hook=count, object_hook=count, **lengths)
    except msgpack.StackError as error:
        raise JobError("too_large", TOO_DEEP) from error
    except (ValueError, msgpack.UnpackException) as error:
        if re.search("exceeds max_(array|map)_len", str(error)):
            raise too_many from error
        raise JobError("malformed_request", f"the body is not msgpack: {error!r}") from error
    _check_depth(value)
    return value


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [y for x in level if isinstance(x, list | dict) for y in (x.values() if isinstance(x, dict) else x)]
    if any(isinstance(x, list | dict) for x in level):
        raise JobError("too_large", TOO_DEEP)


class _Refusal(JobError, HTTPException):
    """While FastAPI reads a body, it turns any other exception into a bare 400."""


class DeclaredBodies:
    """Puts the same bounds on the JSON that FastAPI reads for a route, which it would take at any size."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread = True

        async def receive_checked() -> Message:
            nonlocal unread
            # The router has filled in the route by the time that anything asks for the body.
            if not (unread and getattr(scope.get("route"), "body_field", None)):
                return await receive()
            unread = False
            try:
                if body := await read_body(Request(scope, receive), MAX_JSON_BYTES):
                    parse_json("the body", as_text("the body", body))
            except JobError as error:
                raise _Refusal(error.code, error.message) from error
            return {"type": "http.request", "body": body}

        await self._app(scope, receive_checked, send)
