"""/v1/uploads: addresses that take one large file each, without a key."""

import asyncio
import secrets
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from framequeue.api.jobs import IdempotencyKey
from framequeue.api.service import Served, Service
from framequeue.jobs.errors import JobError
from framequeue.jobs.job import new_id
from framequeue.jobs.keys import OPERATOR, Key
from framequeue.store.blobs import check_size
from framequeue.store.records import IDEMPOTENCY_SECONDS, for_key, too_many_bytes
from framequeue.store.sources import UPLOAD, upload_key, upload_url

VALID_SECONDS = 3600
HOLD_SECONDS = 2 * VALID_SECONDS  # A PUT may begin at its address's last moment.
LARGEST_PUT_BYTES = 5 * 2**30  # On AWS.

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])

Size = Annotated[int | None, Query(ge=0, description="The file's bytes, if you know them. Send exactly so many.")]


class Upload(BaseModel):
    url: str = Field(description="Use it as a job's input, once the file is there.")
    upload_url: str = Field(description="Send the file's bytes here.")
    method: Literal["PUT"] = "PUT"
    expires_at: datetime = Field(description="When `upload_url` stops working.")


@router.post("", status_code=201)
def create_upload(service: Served, size: Size = None, idempotency_key: IdempotencyKey = None) -> Upload:
    check_size(size or 0, service.settings.max_file_bytes)
    records, id = service.queue.records, new_id()
    if idempotency_key:
        id = records.remember(f"upload-once:{for_key(service.key.name, idempotency_key)}", id, IDEMPOTENCY_SECONDS)
    id = upload_url(id, service.key.name).removeprefix(UPLOAD)
    expires_at = datetime.fromtimestamp(int(time.time()) + VALID_SECONDS, UTC)
    address = _address_at_store(service, upload_key(UPLOAD + id), size)
    if address is None:
        signature = secrets.token_urlsafe(24)
        records.remember(f"upload:{signature}", _permit(id, service.key), VALID_SECONDS)
        address = f"{service.url}{router.prefix}/{id}?signature={signature}"
    return Upload(url=UPLOAD + id, upload_url=address, expires_at=expires_at)


def _address_at_store(service: Service, file: str, size: int | None) -> str | None:
    """The store asks nobody before it takes a file, so the bytes are set aside first."""
    address, quota = service.queue.blobs.presign_upload(file, VALID_SECONDS, size), service.quota
    if address and size is None:
        # Guesses may take only half of the key's room. After that the API takes the file, and counts it as it comes.
        is_held = replace(quota, limit=quota.limit // 2).hold(file, LARGEST_PUT_BYTES, seconds=HOLD_SECONDS)
        return address if is_held else None
    if address and size and not quota.hold(file, size, seconds=HOLD_SECONDS):
        raise too_many_bytes(quota.limit)
    return address


def _permit(id: str, key: Key) -> str:
    """A key that replaces another was made at another time, so the addresses of a leaked secret end with it."""
    return f"{id} {key.created_at}"


def _key_of_permit(service: Service, permit: str) -> Key:
    id = permit.partition(" ")[0]
    key = service.queue.keys.live(id.partition(".")[2] or OPERATOR)
    if permit not in (id, _permit(id, key)):  # 0.4.0 kept the id alone.
        raise JobError("key_revoked", f"the key {key.name} has been replaced since it got this address")
    return key


@router.put("/{id}", status_code=204)
async def put_upload(id: str, signature: str, request: Request, service: Served) -> None:
    """Where `upload_url` points unless the store takes the file itself."""
    permit = await asyncio.to_thread(service.queue.records.recall, f"upload:{signature}")
    if permit is None or permit.partition(" ")[0] != id:
        raise JobError("forbidden", "this upload address is wrong or has expired")
    request.state.key = await asyncio.to_thread(_key_of_permit, service, permit)
    async with service.serving(request).intake() as intake:
        file = intake.begin(upload_key(UPLOAD + id))
        async for chunk in request.stream():
            await file.write(chunk)
        await asyncio.to_thread(_key_of_permit, service, permit)  # A file may take hours to arrive.
        hold = intake.quota.hold
        if await asyncio.to_thread(hold, file.key, file.size, seconds=HOLD_SECONDS, instead_of=intake.id) is None:
            raise too_many_bytes(intake.quota.limit)
        await file.commit()
        intake.keep = True
