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
ROUTES = ("chat/completions", "embeddings", "models")
# By the first word of one of OpenAI's other routes, what does that work here.
INSTEAD = {
    "responses": "use /openai/v1/chat/completions",
    "completions": "use /openai/v1/chat/completions",
    "batches": "for a batch, use /v1/batches",
    "files": "for a large file, use /v1/uploads",
    "uploads": "for a large file, use /v1/uploads",
    "images": "for a picture, send the task `generate` to /v1/jobs",
    "moderations": "to moderate a picture, send the task `classify` to /v1/jobs",
    "vector_stores": "to search a batch's output, use /v1/search",
}


def route_advice(path: str) -> str | None:
    """For a path that matches no route, if one of OpenAI's clients may have asked for it."""
    asked = re.sub(r"^(/openai|/v1)*/", "", path)
    if asked in ROUTES:
        return f"there is no {path}; the base URL for OpenAI's clients ends in /openai/v1"
    if not path.startswith(PREFIX):
        return None
    instead = INSTEAD.get(asked.partition("/")[0], "every other task goes to /v1/jobs")
    return f"of OpenAI's routes, this service has only {', '.join(ROUTES)}; {instead}. /docs describes them all"


def envelope(status: int, code: str, message: str) -> dict[str, Any]:
    kind = TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    named = re.match(r"([\w.]+): ", message) if code == "invalid_request" else None
    return {"error": {"message": message, "type": kind, "param": named and named[1], "code": CODES.get(code, code)}}


def error_response(status: int, code: str, message: str, headers: Mapping[str, str] | None) -> JSONResponse:
    status = 400 if status == 422 else status
    retry = {"x-should-retry": "false"} if code in LASTING else {}
    return JSONResponse(envelope(status, code, message), status, {**(headers or {}), **retry})
