"""/v1/uploads: addresses that take one large file each, without a key."""

import secrets
import time
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from framequeue.api.routes.jobs import IdempotencyKey
from framequeue.api.service import Served, Service
from framequeue.api.thread_pools import in_store_thread
from framequeue.inputs.sources import UPLOAD, upload_key, upload_url
from framequeue.schema.errors import JobError
from framequeue.schema.job import new_id
from framequeue.schema.keys import OPERATOR, Key
from framequeue.state import keys, memos
from framequeue.state.encoding import IDEMPOTENCY_SECONDS, for_key
from framequeue.state.errors import too_many_bytes
from framequeue.storage.driver import Presigned, check_size

VALID_SECONDS = 3600
RESERVATION_SECONDS = 2 * VALID_SECONDS  # A PUT may begin at its address's last moment.
LARGEST_PUT_BYTES = 5 * 2**30  # On AWS.

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])

Size = Annotated[int | None, Query(ge=0, description="The file's bytes, if you know them. Send exactly so many.")]


class Upload(BaseModel):
    url: str = Field(description="Use it as a job's input, once the file is there.")
    upload_url: str = Field(description="Send the file's bytes here.")
    method: Literal["PUT"] = "PUT"
    expires_at: datetime = Field(description="When `upload_url` stops working.")


@router.post("", status_code=201)
async def create_upload(service: Served, size: Size = None, idempotency_key: IdempotencyKey = None) -> Upload:
    check_size(size or 0, service.settings.max_file_bytes)
    id = new_id()
    if idempotency_key:
        name = f"upload-once:{for_key(service.key.name, idempotency_key)}"
        id = await service.run(memos.remember(name, id, IDEMPOTENCY_SECONDS))
    id = upload_url(id, service.key.name).removeprefix(UPLOAD)
    now = int(time.time())
    address = await _address_at_store(service, upload_key(UPLOAD + id), size)
    if address is None:
        signature = secrets.token_urlsafe(24)
        await service.run(memos.remember(f"upload:{signature}", _permit(id, service.key), VALID_SECONDS))
        address = Presigned(f"{service.url}{router.prefix}/{id}?signature={signature}", VALID_SECONDS)
    return Upload(
        url=UPLOAD + id, upload_url=address.url, expires_at=datetime.fromtimestamp(now + address.seconds, UTC)
    )


async def _address_at_store(service: Service, file: str, size: int | None) -> Presigned | None:
    """The store asks nobody before it takes a file, so the bytes are set aside first."""
    address = await in_store_thread(service.queue.blobs.driver.presign_upload, file, VALID_SECONDS, size)
    quota = service.quota
    if address and size is None:
        # Guesses may take only half of the key's room. After that the API takes the file, and counts it as it comes.
        guess = quota._replace(limit=quota.limit // 2).reserve(file, LARGEST_PUT_BYTES, RESERVATION_SECONDS)
        return address if await service.run(guess) else None
    if address and size and not await service.run(quota.reserve(file, size, RESERVATION_SECONDS)):
        raise too_many_bytes(quota.limit)
    return address


def _permit(id: str, key: Key) -> str:
    """A key that replaces another was made at another time, so the addresses of a leaked secret end with it."""
    return f"{id} {key.created_at}"


async def _key_of_permit(service: Service, permit: str) -> Key:
    id = permit.partition(" ")[0]
    key = await service.run(keys.valid(id.partition(".")[2] or OPERATOR))
    if permit not in (id, _permit(id, key)):  # 0.4.0 kept the id alone.
        raise JobError("key_revoked", f"the key {key.name} has been replaced since it got this address")
    return key


@router.put("/{id}", status_code=204)
async def put_upload(id: str, signature: str, request: Request, service: Served) -> None:
    """Where `upload_url` points unless the store takes the file itself."""
    permit = await service.run(memos.recall(f"upload:{signature}"))
    if permit is None or permit.partition(" ")[0] != id:
        raise JobError("forbidden", "this upload address is wrong or has expired")
    request.state.key = await _key_of_permit(service, permit)
    async with service.serving(request).incoming_files() as incoming:
        file = incoming.begin(upload_key(UPLOAD + id))
        async for chunk in request.stream():
            await file.write(chunk)
        await _key_of_permit(service, permit)  # A file may take hours to arrive.
        reserving = incoming.quota.reserve(file.key, file.size, RESERVATION_SECONDS, instead_of=incoming.id)
        if await service.run(reserving) is None:
            raise too_many_bytes(incoming.quota.limit)
        await file.commit()
        incoming.keep = True
