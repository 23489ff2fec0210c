"""What the client gives back, beside the shapes of the HTTP API."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import httpx
from pydantic_core import from_json

from framequeue.client.connection import BaseConnection
from framequeue.client.inputs import Source
from framequeue.schema.errors import JobError
from framequeue.schema.job import UNFINISHED, Job
from framequeue.schema.text_stream import TextStream

RECONNECT_SECONDS = 0.5


class Succeeded(Job):
    result: dict[str, Any]

    @classmethod
    def of(cls, job: Job) -> "Succeeded":
        """Raises for a job that has ended in any other way."""
        if job.status != "succeeded":
            code, message = (job.error.code, job.error.message) if job.error else (job.status, "the job was canceled")
            raise JobError(code, message)
        return cls.model_construct(**dict(job))


class Item(NamedTuple):
    """What became of one input of `map`: either a job that succeeded, or an error."""

    input: Source
    job: Succeeded | None
    error: JobError | None

    @property
    def result(self) -> dict[str, Any]:
        """Raises the input's error, if it has one."""
        if self.job is None:
            raise self.error or AssertionError
        return self.job.result


async def follow_text(service: BaseConnection[Any], id: str) -> AsyncGenerator[str]:
    """Connects again until the job has ended. Raises unless it succeeded."""
    text = TextStream()
    while True:
        response = await service.send("GET", f"/v1/jobs/{id}/events", stream=True)
        with suppress(httpx.TransportError):
            async with aclosing(service.events(response)) as events:
                async for event in events:
                    if not (data := event.data):
                        continue
                    name = event.event
                    if name == "text" and (added := text.news(**from_json(data))):
                        yield added
                    elif name == "status" and (job := Job.model_validate_json(data)).status not in UNFINISHED:
                        if added := text.rest(Succeeded.of(job).result.get("text", "")):
                            yield added
                        return
        await service.sleep(RECONNECT_SECONDS)
