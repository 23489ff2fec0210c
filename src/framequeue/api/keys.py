"""/v1/keys, for the operator."""

from fastapi import APIRouter, Depends
from pydantic import BaseModel

from framequeue.api.service import Served
from framequeue.jobs.errors import JobError
from framequeue.jobs.keys import OPERATOR, Key, KeyRequest, NewKey


async def _only_the_operator(service: Served) -> None:
    if service.key.name != OPERATOR:
        raise JobError("forbidden", "only the operator manages keys: with FRAMEQUEUE_KEY, or on the service's machine")


router = APIRouter(prefix="/v1/keys", tags=["keys"], dependencies=[Depends(_only_the_operator)])


class KeyList(BaseModel):
    keys: list[Key]


@router.post("", status_code=201)
def create_key(request: KeyRequest, service: Served, replace: bool = False) -> NewKey:
    """From the first key on, every caller needs one. With `replace`, a key of that name hands its jobs to this one."""
    key = service.queue.keys.create(request, replace=replace)
    service.callers.refresh()
    return key


@router.get("")
def list_keys(service: Served) -> KeyList:
    return KeyList(keys=list(service.queue.keys.all().values()))


@router.delete("/{name}")
def revoke_key(name: str, service: Served) -> Key:
    """Other API processes refuse it within a second."""
    key = service.queue.keys.revoke(name)
    service.callers.refresh()
    return key
