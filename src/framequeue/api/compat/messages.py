"""What the JSON protocols share."""

from typing import TypeVar

from pydantic import BaseModel

from framequeue.api.bodies import read_json
from framequeue.api.compat.answering import MAX_BODY_BYTES, Asking
from framequeue.jobs.errors import validated

Message = TypeVar("Message", bound=BaseModel)


async def read_message(asking: Asking, kind: type[Message]) -> Message:
    return validated(kind, await read_json(asking.request, MAX_BODY_BYTES))


def picture_address(picture: str) -> str:
    return picture if picture.startswith("data:") else f"data:;base64,{picture}"
