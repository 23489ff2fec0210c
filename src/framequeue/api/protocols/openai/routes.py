"""/openai/v1"""

from typing import Any, TypeVar

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from framequeue.api.openai_errors import PREFIX
from framequeue.api.parsing.bodies import read_json
from framequeue.api.protocols.model_request import MAX_BODY_BYTES, ModelRequest
from framequeue.api.protocols.openai import chat, embeddings
from framequeue.api.protocols.openai.requests import ChatRequest, EmbeddingRequest
from framequeue.api.service import Served, Service
from framequeue.schema.errors import JobError, explain

TASKS = {"embed", "caption"}

Body = TypeVar("Body", ChatRequest, EmbeddingRequest)

router = APIRouter(prefix=f"{PREFIX}v1", tags=["openai"])


def _models(service: Service) -> dict[str, dict[str, Any]]:
    """By name, the models that these routes can use."""
    names = [model.name for model in service.router.models() if TASKS & set(model.tasks)]
    return {name: {"id": name, "object": "model", "created": 0, "owned_by": "framequeue"} for name in names}


def _model(service: Service, name: str) -> dict[str, Any]:
    if name not in (models := _models(service)):
        raise JobError("model_not_found", f"there is no model {name!r}; there are {', '.join(models)}")
    return models[name]


async def _read(request: Request, service: Service, kind: type[Body]) -> tuple[ModelRequest, Body]:
    try:
        asked = kind.model_validate(await read_json(request, MAX_BODY_BYTES))
    except ValidationError as error:
        reason = explain(error).replace("unknown field", "this service cannot honour it as given, so leave it out")
        raise JobError("invalid_request", reason) from error
    return ModelRequest(_model(service, asked.model)["id"], request, service), asked


@router.get("/models")
async def list_openai_models(service: Served) -> dict[str, Any]:
    return {"object": "list", "data": list(_models(service).values())}


@router.get("/models/{model}")
async def get_openai_model(model: str, service: Served) -> dict[str, Any]:
    return _model(service, model)


@router.post("/embeddings", response_class=Response)
async def create_embeddings(request: Request, service: Served) -> Response:
    """OpenAI's request. `input` holds texts and data addresses or, with the `modality` image or video, addresses."""
    reply = await embeddings.embed(*await _read(request, service, EmbeddingRequest))
    return Response(orjson.dumps(reply), media_type="application/json")


@router.post("/chat/completions", response_class=Response)
async def create_chat_completion(request: Request, service: Served) -> Response:
    """OpenAI's request, with `text`, `image_url` and `video_url` parts. Hanging up cancels the job."""
    return await chat.complete(*await _read(request, service, ChatRequest))
