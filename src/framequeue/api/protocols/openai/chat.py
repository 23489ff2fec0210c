"""/chat/completions as a `caption` job."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from framequeue.api.event_stream import EventStream
from framequeue.api.protocols.model_request import ModelRequest
from framequeue.api.protocols.openai.requests import ChatMessage, ChatRequest, TextPart
from framequeue.api.protocols.openai.streaming import ChunkStream
from framequeue.schema.errors import JobError
from framequeue.schema.request import Input
from framequeue.schema.text_stream import TextStream

HIGH_DETAIL_TILES = 5  # Two by two, and the whole picture.
NOT_PARAMS = {"model", "messages", "stream", "stream_options", "max_completion_tokens", "max_tokens"}


def _conversation(messages: list[ChatMessage]) -> tuple[list[Input], dict[str, Any]]:
    """A job's inputs, and the parameters that say what is asked about them."""
    inputs: list[Input] = []
    params: dict[str, Any] = {}
    turns: list[dict[str, Any]] = []
    for message in messages:
        content: list[str | int] = []
        for part in message.content:
            content.append(part.text if isinstance(part, TextPart) else len(inputs))
            if not isinstance(part, TextPart):
                inputs.append(Input(url=part.address.url))
                if part.address.detail in ("high", "original"):
                    params["max_tiles"] = HIGH_DETAIL_TILES
        texts = [x for x in content if isinstance(x, str)]
        if len(texts) == 1:  # Clients put a question first, and the models were taught with it last.
            content.sort(key=lambda x: isinstance(x, str))
        turns.append({"role": "system" if message.role == "developer" else message.role, "content": content})
    if len(turns) == 1 and turns[0]["role"] == "user" and inputs and len(texts) <= 1:
        return inputs, params | ({"prompt": texts[0]} if texts else {})  # A model with no chat can take this too.
    return inputs, params | {"messages": turns}


async def _submit(call: ModelRequest, asked: ChatRequest) -> str:
    inputs, params = _conversation(asked.messages)
    if limits := [x for x in (asked.max_completion_tokens, asked.max_tokens) if x]:
        params["max_new_tokens"] = min(limits)
    if asked.temperature:  # So that a job which starts again after a fault repeats what it has streamed.
        params["seed"] = secrets.randbits(63)
    params |= asked.model_dump(exclude=NOT_PARAMS, exclude_none=True)
    return await call.submit("caption", inputs, params)


def _usage(result: dict[str, Any]) -> dict[str, int] | None:
    counts = result.get("usage")
    return counts and counts | {"total_tokens": counts["prompt_tokens"] + counts["completion_tokens"]}


def _choices(finish_reason: str | None, **said: Any) -> dict[str, Any]:
    return {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}


async def complete(call: ModelRequest, asked: ChatRequest) -> Response:
    id = await _submit(call, asked)
    head = {"id": f"chatcmpl-{id}", "created": int(time.time()), "model": asked.model}
    if asked.stream:
        chunks = _chunks(call, id, asked.stream_options.include_usage)
        return ChunkStream(head | {"object": "chat.completion.chunk"}, chunks, lambda: call.service.forget(id))
    result = await call.result(id)
    message = {"role": "assistant", "content": result["text"], "refusal": None}
    choices = _choices(result.get("finish_reason", "stop"), message=message)
    return JSONResponse(head | {"object": "chat.completion", **choices, "usage": _usage(result)})


async def _chunks(call: ModelRequest, id: str, with_usage: bool) -> AsyncGenerator[dict[str, Any]]:
    text = TextStream()
    role = {"role": "assistant"}  # In the first chunk only.
    async with aclosing(EventStream(call.service, id).events()) as events:
        async for event in events:
            if event.event == "failure":
                raise JobError(**event.data)
            if event.event == "text" and (added := text.news(**event.data)):
                yield _choices(None, delta=role | {"content": added})
                role = {}
    result = await call.result(id)
    if (added := text.rest(result["text"])) or role:
        yield _choices(None, delta=role | {"content": added})
    yield _choices(result.get("finish_reason", "stop"), delta={})
    if with_usage:
        yield {"choices": [], "usage": _usage(result)}
