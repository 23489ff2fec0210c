"""/v1/events/s3: a bucket's "object created" notifications become jobs."""

import asyncio
import hashlib
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field, Json

from framequeue.api.parsing.bodies import read_json
from framequeue.api.parsing.s3_notifications import Change, read_changes
from framequeue.api.service import Served, Service
from framequeue.inputs.network_guard import check_webhook
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.file_names import why_passed_over
from framequeue.schema.job import new_id
from framequeue.schema.request import Input, JobRequest, Priority
from framequeue.schema.webhooks import WebhookUrl
from framequeue.state.encoding import for_key
from framequeue.tasks.batches import readable_url
from framequeue.tasks.submission import MAX_RECORD_BYTES, new_job

router = APIRouter(tags=["jobs"])


class Subscription(BaseModel):
    """It is all in the address, which is the only part of a notification that a bucket's owner can set."""

    model_config = ConfigDict(extra="forbid")

    task: str
    model: str | None = None
    params: Json[dict[str, Any]] | None = Field(None, description="The task's parameters, as JSON.")
    webhook: WebhookUrl | None = None
    priority: Priority = "live"


class Submitted(BaseModel):
    jobs: list[str] = Field(description="An id for each new picture or video. A repeated event gives its first job's.")


_BODY = {"required": True, "content": {"application/json": {"schema": {"type": ["object", "array"]}}}}


@router.post("/v1/events/s3", openapi_extra={"requestBody": _BODY})
async def submit_notification(wanted: Annotated[Subscription, Query()], request: Request, service: Served) -> Submitted:
    """Takes S3's and MinIO's `Records`, EventBridge's events, and either of them in an envelope of SNS or SQS.

    Other kinds of event, folder markers, hidden files and sidecars make no job.
    """
    body = await read_json(request, MAX_RECORD_BYTES)
    template = JobRequest(**wanted.model_dump(exclude_none=True), inputs=[Input(url="")])
    model, params = service.router.route(template)
    if wanted.webhook:
        check_webhook(wanted.webhook, service.settings.allow_networks)

    match body:  # Only now, so that SNS is never subscribed to an address that would refuse every event.
        case {"Type": "SubscriptionConfirmation", "SubscribeURL": str(address)}:
            await service.in_own_thread(address, service.queue.sources.web.headers, address)
            return Submitted(jobs=[])
        case {"Type": "UnsubscribeConfirmation"}:
            return Submitted(jobs=[])

    jobs = []
    for change in read_changes(body):
        if not change.is_new_content or why_passed_over(change.decoded_key):
            continue
        key = await _key_of(change, service)
        url, etag = f"s3://{change.bucket}/{key}", change.etag.strip('"')
        # A store in the same bucket would otherwise make jobs of its own files, without end.
        if service.queue.sources.grants.is_own(url):
            continue
        await service.check(url)
        metadata = {"bucket": change.bucket, "key": key, "etag": etag, "version_id": change.version}
        job = template.model_copy(update={"inputs": [Input(url=readable_url(url, etag, False))], "metadata": metadata})
        idempotency_key = f"s3\n{hashlib.sha256(job.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]}"
        jobs.append(new_job(new_id(), job, model, params, [], for_key(service.key.name, idempotency_key)))
    return Submitted(jobs=[accepted.id for accepted in await asyncio.gather(*map(service.enqueue, jobs))])


async def _key_of(change: Change, service: Service) -> str:
    """Where `a+b` may be the key or may stand for `a b`, the bucket decides."""
    if change.key_is_encoded or change.given_key == change.decoded_key:
        return change.decoded_key
    url = f"s3://{change.bucket}/{change.given_key}"
    try:
        await service.check(url)
        version, _ = await service.in_own_thread(url, service.queue.sources.describe, url)
    except TransientError:
        raise
    except JobError:
        return change.decoded_key
    return change.given_key if change.etag.strip('"') in ("", version) else change.decoded_key
