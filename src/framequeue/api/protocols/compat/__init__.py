"""/compat: the protocols of single-model servers, so that their clients work unchanged."""

from typing import Any

import msgpack
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from framequeue.api.problems import speaks_msgpack
from framequeue.api.protocols.compat import captions, embeddings, pictures
from framequeue.api.protocols.model_request import ForModel

router = APIRouter(prefix="/compat", tags=["compat"])


def _packed(value: Any) -> Response:
    return Response(msgpack.packb(value), media_type="application/msgpack")


@router.post("/{model}/", response_class=Response)
@router.post("/{model}", include_in_schema=False)
async def ask(call: ForModel) -> Response:
    """For a captioning model, JSON `{"inputs": {"mode", "image", ...}}` gives text or log-probabilities.

    For any other, msgpack `{"images": [bytes]}` or `{"text": [str]}` gives little-endian float16 vectors.
    """
    if speaks_msgpack(call.request.scope):
        return _packed(await embeddings.embed(call))
    return JSONResponse(await captions.answer_about_picture(call))


@router.post("/{model}/generate", response_class=Response)
@router.post("/{model}//generate", include_in_schema=False)
async def generate(call: ForModel) -> Response:
    """For a captioning model, JSON `{"images": [base64 frames], "parameters": {...}}` gives `{"generated_text"}`.

    For one that can `generate`, it is as the GET.
    """
    if call.service.router.can(call.entry.name, "generate"):
        return await converse(call)
    return JSONResponse(await captions.describe_video(call))


@router.get("/{model}/generate", response_class=Response)
@router.get("/{model}//generate", include_in_schema=False)
async def converse(call: ForModel) -> Response:
    """JSON `{"text", "images": [base64 or 32 ids], ...}` gives `{"text", "images", "images_ids", "error_msg"}`."""
    return JSONResponse(await pictures.converse(call))


# Clients append "config" or "/config" to a base with or without its last slash, and follow no redirect.
@router.get("/{model}/config", response_class=Response)
@router.get("/{model}//config", include_in_schema=False)
@router.get("/{model}config", include_in_schema=False)
async def config(call: ForModel) -> Response:
    """msgpack `{"model", "batch", "image_size", "embedding_size"}`."""
    return _packed(await embeddings.config(call))


@router.get("/{model}/", status_code=204)
@router.get("/{model}", status_code=204, include_in_schema=False)
async def ping(call: ForModel) -> None:
    """204 if the model is in the catalog."""
