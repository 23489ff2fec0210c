"""What the protocols share: a request becomes an ordinary job, which is deleted once it is answered."""

from typing import Annotated, Any

from fastapi import Depends, Request

from framequeue.api.parsing.bodies import read_json
from framequeue.api.service import Served, Service
from framequeue.catalog import Entry
from framequeue.schema.errors import JobError, Shape, TransientError, validated
from framequeue.schema.request import Input, JobRequest

MAX_BODY_BYTES = 256 * 2**20
LONGEST_QUEUE_SECONDS = 1800


class ModelRequest:
    """One request to one model."""

    def __init__(self, model: str, request: Request, service: Service) -> None:
        try:
            self.entry: Entry = service.router.entry(model)
        except JobError as error:
            raise JobError("not_found", error.message) from error
        self.request = request
        self.service = service

    async def submit(
        self, task: str, inputs: list[Input], params: dict[str, Any], files: list[bytes] | None = None
    ) -> str:
        job = JobRequest(task=task, model=self.entry.name, inputs=inputs, params=params, ttl=LONGEST_QUEUE_SECONDS)
        return await self.service.submit(job, files)

    async def result(self, id: str) -> Any:
        return await self.service.answer(id, self._check_client)

    async def run(
        self, task: str, inputs: list[Input], params: dict[str, Any], files: list[bytes] | None = None
    ) -> Any:
        return await self.result(await self.submit(task, inputs, params, files))

    async def _check_client(self) -> None:
        if await self.request.is_disconnected():
            raise TransientError("interrupted", "the request was interrupted; send it again")


async def _asking(model: str, request: Request, service: Served) -> ModelRequest:
    return ModelRequest(model, request, service)


ForModel = Annotated[ModelRequest, Depends(_asking)]


async def read_message(call: ModelRequest, kind: type[Shape]) -> Shape:
    return validated(kind, await read_json(call.request, MAX_BODY_BYTES))


def picture_address(picture: str) -> str:
    return picture if picture.startswith("data:") else f"data:;base64,{picture}"
