"""What the JSON protocols share."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from framequeue.api.bodies import read_json
from framequeue.api.compat.answering import MAX_BODY_BYTES, Asking
from framequeue.jobs.errors import JobError, explain
from framequeue.jobs.request import Input

Message = TypeVar("Message", bound=BaseModel)


async def read_message(asking: Asking, kind: type[Message]) -> Message:
    try:
        return kind.model_validate(await read_json(asking.request, MAX_BODY_BYTES))
    except ValidationError as error:
        raise JobError("invalid_request", explain(error)) from error


def picture_address(picture: str) -> str:
    return picture if picture.startswith("data:") else f"data:;base64,{picture}"


async def run_job(asking: Asking, task: str, inputs: list[Input], params: dict[str, Any]) -> Any:
    async with asking.service.intake() as intake:
        id = await asking.submit(intake, task, inputs, params)
    return await asking.result(id)
