"""Other servers' protocols, as translations into jobs."""

from typing import Any

import msgpack
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from framequeue.api.compat import captions, embeddings, pictures
from framequeue.api.compat.answering import Asked
from framequeue.api.problems import speaks_msgpack

router = APIRouter(prefix="/compat", tags=["compat"])


def _packed(value: Any) -> Response:
    return Response(msgpack.packb(value), media_type="application/msgpack")


@router.post("/{model}/", response_class=Response)
@router.post("/{model}", include_in_schema=False)
async def ask(asking: Asked) -> Response:
    """For a captioning model, JSON `{"inputs": {"mode", "image", ...}}` gives text or log-probabilities.

    For any other, msgpack `{"images": [bytes]}` or `{"text": [str]}` gives little-endian float16 vectors.
    """
    if speaks_msgpack(asking.request.scope):
        return _packed(await embeddings.embed(asking))
    return JSONResponse(await captions.answer_about_picture(asking))


@router.post("/{model}/generate", response_class=Response)
@router.post("/{model}//generate", include_in_schema=False)
async def generate(asking: Asked) -> Response:
    """For a captioning model, JSON `{"images": [base64 frames], "parameters": {...}}` gives `{"generated_text"}`.

    For one that can `generate`, it is as the GET.
    """
    if asking.service.router.can(asking.entry.name, "generate"):
        return await converse(asking)
    return JSONResponse(await captions.describe_video(asking))


@router.get("/{model}/generate", response_class=Response)
@router.get("/{model}//generate", include_in_schema=False)
async def converse(asking: Asked) -> Response:
    """JSON `{"text", "images": [base64 or 32 ids], ...}` gives `{"text", "images", "images_ids", "error_msg"}`."""
    return JSONResponse(await pictures.converse(asking))


# Clients append "config" or "/config" to a base with or without its last slash, and follow no redirect.
@router.get("/{model}/config", response_class=Response)
@router.get("/{model}//config", include_in_schema=False)
@router.get("/{model}config", include_in_schema=False)
async def config(asking: Asked) -> Response:
    """msgpack `{"model", "batch", "image_size", "embedding_size"}`."""
    return _packed(await embeddings.config(asking))


@router.get("/{model}/", status_code=204)
@router.get("/{model}", status_code=204, include_in_schema=False)
async def ping(asking: Asked) -> None:
    """204 if the model is in the catalog."""
