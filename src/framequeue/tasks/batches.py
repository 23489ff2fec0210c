"""Turns a batch request into its plan, and an input of a batch into its job."""

import hashlib
import json
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from framequeue.catalog import Entry
from framequeue.inputs.locations import open_location
from framequeue.inputs.sources import PINNED, Sources, as_owner
from framequeue.models import Params
from framequeue.models.fingerprint import code_digest, local_weights_digest
from framequeue.outputs.hold import wait_until_free
from framequeue.outputs.manifest import Manifest, check_output, read_manifest
from framequeue.schema.addresses import bucket_and_key, scheme, without_secrets
from framequeue.schema.batch import BATCH_PREFIX, BatchRequest
from framequeue.schema.errors import JobError
from framequeue.schema.file_names import address_kind
from framequeue.schema.job import new_id
from framequeue.schema.keys import Key
from framequeue.schema.recipe import Recipe
from framequeue.schema.request import Input, JobRequest
from framequeue.state import batches
from framequeue.state.batches import NewItem, Plan
from framequeue.state.encoding import for_key
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router
from framequeue.tasks.submission import MAX_RECORD_BYTES

# A segmented video costs several pieces, so that one worker does not claim a night's work while others idle.
PIECES_IN_HAND = 4


def _digest(value: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _changed_defaults(params: type[Params], begun: Recipe | None) -> dict[str, Any]:
    if begun:
        return {name: begun.defaults.get(name, earlier) for name, earlier in params.earlier_defaults.items()}
    return {name: params.model_fields[name].get_default(call_default_factory=True) for name in params.earlier_defaults}


def find_recipe(router: Router, request: BatchRequest, begun: Recipe | None = None) -> tuple[Recipe, Params]:
    """Work that has `begun` keeps the defaults that it began with."""
    defaults = _changed_defaults(router.choose(request.task, request.model)[1], begun)
    job = JobRequest(task=request.task, model=request.model, params=defaults | request.params, inputs=[Input(url="")])
    model, checked = router.route(job, in_batch=True)
    entry = router.entry(model)
    recipe = Recipe(
        revision=entry.revision,
        precision=entry.precision,
        options=_digest(entry.options)[:16] if entry.options else None,
        task=request.task,
        model=model,
        weights=entry.source,
        params=checked.model_dump(mode="json"),
        defaults=defaults,
        format=request.format,
    )
    return recipe, checked


def take_fingerprint(entry: Entry, cache: Path) -> dict[str, str | None]:
    """Of the model as it is on this host's disk. The first time, that reads all of its weights."""
    if entry.is_vouched_for:
        return {}
    # An upgrade may move or mend one of our own classes, and its outputs must go on.
    marks: dict[str, str | None] = {"class": entry.class_path.partition(":")[2]}
    if entry.is_plug_in:
        marks = {"class": entry.class_path, "code": code_digest(entry)}
    if entry.has_local_weights:
        marks["weight files"] = local_weights_digest(entry, cache)
    return marks


def submit_batch(
    queue: Queue,
    router: Router,
    key: Key,
    request: BatchRequest,
    idempotency_key: str | None,
    *,
    owner: bool,
    cache: Path,
) -> str:
    """Refuses at once what the dispatcher would refuse later. Returns the batch's id."""
    if len(request.model_dump_json()) > MAX_RECORD_BYTES:
        raise JobError("too_large", f"a batch's patterns, params and metadata may take {MAX_RECORD_BYTES} bytes")
    model = find_recipe(router, request)[0].model
    fingerprint = take_fingerprint(router.entry(model), cache)
    id = BATCH_PREFIX + new_id()
    sources = queue.sources_for(key, id)
    out = open_location(sources, request.out, owner=owner, write=True)
    source = _source_url(sources, request.source, owner)
    request = request.model_copy(update={"source": source, "out": out.url, "model": model})
    if not request.dry_run:
        wait_until_free(out, queue.has_batch)
    manifest = read_manifest(out)[0]
    recipe, _ = find_recipe(router, request, _recipe_continued(queue, request, manifest))
    recipe.fingerprint = fingerprint
    check_output(out, manifest, recipe, request.params, overwrite=request.overwrite)
    # "07:00" is another moment on another day, and the same command still.
    ignored = {"finish_by", "webhook", "force", *(() if request.hardware else ("hardware",))}
    command = request.model_dump(exclude=ignored) | {"source": without_secrets(source)}
    digest = for_key(key.name, _digest(command))
    plan = Plan(request=request, recipe=recipe, owner=owner, key=key.name)
    return queue.state.run(batches.create(id, plan, digest, idempotency_key))


def _recipe_continued(queue: Queue, request: BatchRequest, manifest: Manifest | None) -> Recipe | None:
    """`overwrite` starts afresh, unless it is the command of a batch that has stopped halfway."""
    if manifest and request.overwrite:
        record = queue.state.run(batches.get(manifest.batch))
        return manifest.settings if record and not record.batch.finished_at else None
    return manifest.settings if manifest else None


def _source_url(sources: Sources, url: str, owner: bool) -> str:
    """A folder or a prefix ends with a slash; anything else is one file."""
    if scheme(url) == "file":
        path = sources.allowed_path(as_owner(url, owner))
        if path.is_dir():
            return open_location(sources, url, owner=owner).url
        sources.describe(as_owner(url, owner))
        return path.as_uri()
    if scheme(url) != "s3":
        sources.check(without_name(url))
        return url
    location = open_location(sources, url, owner=owner)
    if list(islice(location.walk(), 1)):
        return location.url
    if url.endswith("/") or not bucket_and_key(url)[1]:
        raise JobError("input_not_found", f"there is nothing under {location.url}")
    sources.describe(url)
    return url


def without_name(source: str) -> str:
    """An upload has no name of its own, so `upload://ID#list.csv` may say what kind of list it is."""
    return source.partition("#")[0] if scheme(source) == "upload" else source


def readable_url(uri: str, version: str, owner: bool) -> str:
    """The address by which the service reads an input of a batch."""
    return f"{PINNED}{version} {uri}" if version and scheme(uri) == "s3" else as_owner(uri, owner)


def new_item(batch: str, url: str, version: str, given_params: Any, params: Params) -> NewItem:
    id = hashlib.sha256(f"{batch} {version} {url}".encode()).hexdigest()[:32]
    spec = orjson.dumps({"inputs": [{"url": url}], "params": given_params})
    if address_kind(url) != "video":
        return NewItem(id, params.batch_places(1), spec)
    return NewItem(id, params.batch_places(params.frames) * (PIECES_IN_HAND if params.is_segmented else 1), spec)
