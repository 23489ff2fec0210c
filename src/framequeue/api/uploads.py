"""/v1/uploads: addresses that take one large file each, without a key."""

import asyncio
import secrets
import time
from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from framequeue.api.intake import IncomingFile
from framequeue.api.jobs import IdempotencyKey
from framequeue.api.service import Served
from framequeue.jobs.errors import JobError
from framequeue.jobs.job import new_id
from framequeue.store.records import IDEMPOTENCY_SECONDS, for_key
from framequeue.store.sources import UPLOAD, upload_key, upload_url

VALID_SECONDS = 3600

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])


class Upload(BaseModel):
    url: str = Field(description="Use it as a job's input, once the file is there.")
    upload_url: str = Field(description="Send the file's bytes here.")
    method: Literal["PUT"] = "PUT"
    expires_at: datetime = Field(description="When `upload_url` stops working.")


@router.post("", status_code=201)
def create_upload(service: Served, idempotency_key: IdempotencyKey = None) -> Upload:
    records, id = service.queue.records, new_id()
    if idempotency_key:
        id = records.remember(f"upload-once:{for_key(service.key.name, idempotency_key)}", id, IDEMPOTENCY_SECONDS)
    id = upload_url(id, service.key.name).removeprefix(UPLOAD)
    expires_at = datetime.fromtimestamp(int(time.time()) + VALID_SECONDS, UTC)
    address = service.queue.blobs.presign_upload(upload_key(UPLOAD + id), VALID_SECONDS)
    if address is None:
        signature = secrets.token_urlsafe(24)
        records.remember(f"upload:{signature}", id, VALID_SECONDS)
        address = f"{service.url}{router.prefix}/{id}?signature={signature}"
    return Upload(url=UPLOAD + id, upload_url=address, expires_at=expires_at)


@router.put("/{id}", status_code=204)
async def put_upload(id: str, signature: str, request: Request, service: Served) -> None:
    """Where `upload_url` points when the store is a folder."""
    if await asyncio.to_thread(service.queue.records.recall, f"upload:{signature}") != id:
        raise JobError("forbidden", "this upload address is wrong or has expired")
    file = IncomingFile(service.queue.blobs, upload_key(UPLOAD + id), service.settings.max_file_bytes)
    try:
        async for chunk in request.stream():
            await file.write(chunk)
        await file.commit()
    except BaseException:
        await file.abort()
        raise
