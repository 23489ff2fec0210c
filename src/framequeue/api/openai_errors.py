"""Errors as OpenAI's clients read them."""

import re
from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

PREFIX = "/openai/"
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
CODES = {"unauthorized": "invalid_api_key", "prompt_too_long": "context_length_exceeded"}
# The client would otherwise send these twice more, for the same answer.
LASTING = ("model_error", "crashed", "model_unavailable")


def envelope(status: int, code: str, message: str) -> dict[str, Any]:
    kind = TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    named = re.match(r"([\w.]+): ", message) if code == "invalid_request" else None
    return {"error": {"message": message, "type": kind, "param": named and named[1], "code": CODES.get(code, code)}}


def error_response(status: int, code: str, message: str, headers: Mapping[str, str] | None) -> JSONResponse:
    status = 400 if status == 422 else status
    retry = {"x-should-retry": "false"} if code in LASTING else {}
    return JSONResponse(envelope(status, code, message), status, {**(headers or {}), **retry})
