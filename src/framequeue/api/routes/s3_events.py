"""/v1/events/s3: a bucket's "object created" notifications become jobs."""

import asyncio
import hashlib
from typing import Annotated, Any
from urllib.parse import unquote_plus

from fastapi import APIRouter, Query, Request
from pydantic import AliasPath, BaseModel, ConfigDict, Field, Json, ValidationError

from framequeue.api.parsing.bodies import read_json
from framequeue.api.service import Served
from framequeue.inputs.network_guard import check_webhook
from framequeue.schema.errors import JobError, explain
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


class Change(BaseModel):
    event: str = Field(validation_alias="eventName")
    bucket: str = Field(validation_alias=AliasPath("s3", "bucket", "name"))
    quoted_key: str = Field(validation_alias=AliasPath("s3", "object", "key"))
    etag: str = Field("", validation_alias=AliasPath("s3", "object", "eTag"), pattern=r"^\S*$")
    version: str | None = Field(None, validation_alias=AliasPath("s3", "object", "versionId"))

    @property
    def key(self) -> str:
        return unquote_plus(self.quoted_key)

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def is_new_content(self) -> bool:
        """MinIO also calls it a creation when an object gets tags or a hold."""
        return self.event.removeprefix("s3:") in {f"ObjectCreated:{how}" for how in WAYS_TO_CREATE}


WAYS_TO_CREATE = ("Put", "Post", "Copy", "CompleteMultipartUpload")


class Notification(BaseModel):
    changes: list[Change] | None = Field(None, validation_alias="Records", max_length=1000)
    event: str = Field("", validation_alias="Event")


class Submitted(BaseModel):
    jobs: list[str] = Field(description="An id for each new picture or video. A repeated event gives its first job's.")


_BODY = {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}


@router.post("/v1/events/s3", openapi_extra={"requestBody": _BODY})
async def submit_notification(wanted: Annotated[Subscription, Query()], request: Request, service: Served) -> Submitted:
    """Takes S3's and MinIO's `Records`. Other kinds of event, folder markers, hidden files and sidecars make no job."""
    try:
        notification = Notification.model_validate(await read_json(request, MAX_RECORD_BYTES))
    except ValidationError as error:
        raise JobError("invalid_request", f"this is not an S3 notification: {explain(error)}") from error
    if notification.changes is None and notification.event != "s3:TestEvent":
        raise JobError("invalid_request", "this is not an S3 notification: it has no Records")
    template = JobRequest(**wanted.model_dump(exclude_none=True), inputs=[Input(url="")])
    model, params = service.router.route(template)
    if wanted.webhook:
        check_webhook(wanted.webhook, service.settings.allow_networks)

    jobs = []
    for change in notification.changes or ():
        # A store in the same bucket would otherwise make jobs of its own files, without end.
        if not change.is_new_content or why_passed_over(change.key) or service.queue.sources.grants.is_own(change.url):
            continue
        await service.check(change.url)
        etag = change.etag.strip('"')
        metadata = {"bucket": change.bucket, "key": change.key, "etag": etag, "version_id": change.version}
        job = template.model_copy(
            update={"inputs": [Input(url=readable_url(change.url, etag, False))], "metadata": metadata}
        )
        idempotency_key = f"s3\n{hashlib.sha256(job.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]}"
        jobs.append(new_job(new_id(), job, model, params, [], for_key(service.key.name, idempotency_key)))
    return Submitted(jobs=[accepted.id for accepted in await asyncio.gather(*map(service.enqueue, jobs))])
