"""/v1/keys, for the operator."""

from fastapi import APIRouter, Depends
from pydantic import BaseModel

from framequeue.api.service import Served
from framequeue.schema.errors import JobError
from framequeue.schema.keys import OPERATOR, Key, KeyRequest, NewKey
from framequeue.state import keys


async def _only_the_operator(service: Served) -> None:
    if service.key.name != OPERATOR:
        raise JobError("forbidden", "only the operator manages keys: with FRAMEQUEUE_KEY, or on the service's machine")


router = APIRouter(prefix="/v1/keys", tags=["keys"], dependencies=[Depends(_only_the_operator)])


class KeyList(BaseModel):
    keys: list[Key]


@router.post("", status_code=201)
async def create_key(request: KeyRequest, service: Served, replace: bool = False) -> NewKey:
    """From the first key on, every caller needs one. With `replace`, a key of that name hands its jobs to this one."""
    key = await service.run(keys.create(request, replace=replace))
    await service.callers.refresh()
    return key


@router.get("")
async def list_keys(service: Served) -> KeyList:
    return KeyList(keys=list((await service.run(keys.by_name())).values()))


@router.delete("/{name}")
async def revoke_key(name: str, service: Served) -> Key:
    """Other API processes refuse it within a second."""
    key = await service.run(keys.revoke(name))
    await service.callers.refresh()
    return key
