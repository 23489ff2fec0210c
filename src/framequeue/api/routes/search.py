"""/v1/search"""

import time

from fastapi import APIRouter
from pydantic import BaseModel

from framequeue.api.service import Served, Service
from framequeue.inputs.locations import open_location
from framequeue.models import Params
from framequeue.outputs.manifest import MANIFEST, read_manifest
from framequeue.schema.batch import BatchRequest, Match, SearchRequest
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.recipe import Recipe
from framequeue.schema.request import Input, JobRequest
from framequeue.tasks.batches import find_recipe, take_fingerprint

QUERY_SECONDS = 600
# These choose the frames of the batch's videos, and say nothing about the query.
SAMPLING = Params.model_fields.keys() - {"resample"}

router = APIRouter(tags=["batches"])


class Matches(BaseModel):
    matches: list[Match]


@router.post("/v1/search")
async def search(request: SearchRequest, service: Served) -> Matches:
    """The inputs in a batch's output that are most like a text or a picture, by the model that made it."""
    from framequeue.outputs.search import nearest  # Arrow would add a third to an idle API's memory.

    sources = service.queue.sources.for_key(service.key)
    location = await service.in_own_thread(request.out, open_location, sources, request.out, owner=service.is_owner)
    if (manifest := (await service.in_own_thread(request.out, read_manifest, location))[0]) is None:
        raise JobError("input_not_found", f"{location.url} is not a batch's output: it has no {MANIFEST}")
    made = manifest.settings
    if made.task != "embed":
        raise JobError("invalid_input", f"{location.url} holds results of {made.task}; search needs those of embed")
    ours, _ = find_recipe(service.router, BatchRequest(source="", out="", task=made.task, model=made.model))
    entry, cache = service.router.entry(made.model), service.settings.cache
    ours.fingerprint = await service.in_own_thread(request.out, take_fingerprint, entry, cache)
    ours = made.model_copy(update=ours.model_dump(include={"weights", "revision", "fingerprint"}))
    if refusal := made.refusal(location.url, ours, {}, " as the catalog has now"):
        raise refusal
    vector = await _embed(service, made, request.query)
    return Matches(matches=await service.in_own_thread(request.out, nearest, location, manifest, vector, request.limit))


async def _embed(service: Service, recipe: Recipe, query: Input) -> list[float]:
    params = {name: value for name, value in recipe.params.items() if name not in SAMPLING}
    id = await service.submit(JobRequest(task="embed", model=recipe.model, inputs=[query], params=params))
    deadline = time.monotonic() + QUERY_SECONDS

    async def check_time() -> None:
        if time.monotonic() > deadline:
            raise TransientError("not_ready", f"no worker of {recipe.model} has taken the query")

    vector: list[float] = (await service.answer(id, check_time))["embeddings"][0]
    return vector
