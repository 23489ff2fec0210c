"""Thumbnails, on their way from a dispatcher to the API.

fq:previews    list     the tasks that wait
fq:preview:ID  channel  the answer to one: a JPEG, or a failure as JSON
"""

import asyncio
import secrets

import orjson
from pydantic import BaseModel, Field

from framequeue.schema.errors import JobError
from framequeue.state.channels import Subscriber
from framequeue.state.connection import QUIET_SECONDS, State
from framequeue.state.encoding import encode_failure

TASKS = "fq:previews"
MAX_TASKS = 256
PATIENCE_SECONDS = 30


class ThumbnailTask(BaseModel):
    url: str
    size: int
    start: float = 0
    end: float | None = None
    channel: str = Field(default_factory=lambda: f"fq:preview:{secrets.token_hex(16)}")


async def ask(state: State, subscriber: Subscriber, task: ThumbnailTask) -> bytes:
    await state.async_client.ping()  # A subscriber would wait an outage out in silence.
    heard: asyncio.Queue[bytes | None] = asyncio.Queue()
    try:
        with subscriber.listening(task.channel, heard.put_nowait):
            async with asyncio.timeout(PATIENCE_SECONDS):
                while (answer := await heard.get()) is None:  # Only now can the answer not be missed.
                    adding = state.async_client.pipeline().rpush(TASKS, task.model_dump_json())
                    await adding.ltrim(TASKS, -MAX_TASKS, -1).expire(TASKS, PATIENCE_SECONDS).execute()
    except TimeoutError:
        cause = "the file is too slow to read, or no `framequeue dispatcher` is running"
        raise JobError("no_thumbnail", f"no thumbnail came in {PATIENCE_SECONDS} s: {cause}") from None
    if answer.startswith(b"{"):
        raise JobError(**orjson.loads(answer))
    return answer


def take(state: State) -> ThumbnailTask | None:
    """The next task that someone still waits for, or None after a few quiet seconds."""
    while taken := state.client.blpop([TASKS], QUIET_SECONDS):
        task = ThumbnailTask.model_validate_json(taken[1])
        if state.client.pubsub_numsub(task.channel)[0][1]:
            return task
    return None


def answer(state: State, task: ThumbnailTask, jpeg: bytes | JobError) -> None:
    state.client.publish(task.channel, encode_failure(jpeg) if isinstance(jpeg, JobError) else jpeg)
