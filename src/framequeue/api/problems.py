"""Errors as RFC 9457 problem documents."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgpack
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from framequeue.api import openai_errors as openai
from framequeue.schema.addresses import without_secrets_in
from framequeue.schema.errors import JobError, TransientError
from framequeue.state.errors import RedisError
from framequeue.storage.driver import NoCredentials

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
# SNS can send a key only as the password of Basic, and only once it has been asked for that.
S3_EVENTS = "/v1/events/s3"
STATUS_BY_CODE = {
    "malformed_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "key_revoked": 403,
    "input_refused": 403,
    "webhook_refused": 403,
    "not_found": 404,
    "model_not_found": 404,
    "output_busy": 409,
    "output_differs": 409,
    "wrong_state": 409,
    "name_taken": 409,
    "too_large": 413,
    "too_many_bytes": 413,
    "too_many_jobs": 429,
    "too_many_requests": 429,
    "internal_error": 500,
    "model_error": 500,
    "crashed": 500,
    "model_unavailable": 503,
    "expired": 503,
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": "A problem document", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for status in ("4XX", "5XX")
}


def speaks_msgpack(scope: Scope) -> bool:
    """Whether a request is in the protocol of embedding servers, whose clients expect an error as one string."""
    if not scope["path"].startswith("/compat/") or scope["path"].endswith("/generate"):
        return False
    model = scope["path"].split("/")[2]
    tasks: list[str] = next((x.tasks for x in scope["app"].state.service.router.models() if x.name == model), [])
    return "embed" in tasks or "caption" not in tasks


def _respond(scope: Scope, status: int, code: str, detail: str, headers: Mapping[str, str] | None) -> Response:
    detail = without_secrets_in(detail.encode(errors="replace").decode())
    if scope["path"].startswith(openai.PREFIX):
        return openai.error_response(status, code, detail, headers)
    if speaks_msgpack(scope):
        return Response(msgpack.packb(detail), status, headers, "application/msgpack")
    document = Problem(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)
    return Response(document.model_dump_json(), status, headers, MEDIA_TYPE)


def problem(scope: Scope, error: JobError) -> Response:
    # A caller who waits is told at once that there are no credentials: most often none are coming.
    will_pass = isinstance(error, TransientError) and not isinstance(error, NoCredentials)
    status = 503 if will_pass else STATUS_BY_CODE.get(error.code, 422)
    challenge = 'Basic realm="framequeue", Bearer' if scope["path"] == S3_EVENTS else "Bearer"
    headers = {401: {"WWW-Authenticate": challenge}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}.get(status)
    return _respond(scope, status, error.code, error.message, headers)


def redis_unavailable(error: RedisError) -> JobError:
    log.warning("Redis failed: %s", error)
    return TransientError("redis_unavailable", "Redis is not available; try again")


async def _handle(request: Request, error: Exception) -> Response:
    scope = request.scope
    match error:
        case JobError():
            return problem(scope, error)
        case HTTPException(status_code=404) if advice := openai.route_advice(scope["path"]):
            return openai.error_response(404, "not_found", without_secrets_in(advice), None)
        case HTTPException(status_code=status):
            return _respond(scope, status, HTTPStatus(status).name.lower(), error.detail, error.headers)
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, x['loc'][1:])) or 'body'}: {x['msg']}" for x in error.errors())
            return problem(scope, JobError("invalid_request", "; ".join(faults)))
        case RedisError():
            return problem(scope, redis_unavailable(error))
        case ClientDisconnect():
            return problem(scope, JobError("malformed_request", "the client hung up"))
        case _:
            return problem(scope, JobError("internal_error", "the server failed; its log has the cause"))


def handle_errors(app: FastAPI) -> None:
    for kind in (JobError, HTTPException, RequestValidationError, RedisError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)
