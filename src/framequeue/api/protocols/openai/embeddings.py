"""/embeddings as `embed` jobs."""

import base64
import re
from typing import Any

import numpy as np

from framequeue.api.protocols.model_request import ModelRequest
from framequeue.api.protocols.openai.requests import EmbeddingRequest
from framequeue.schema.errors import JobError
from framequeue.schema.file_names import address_kind
from framequeue.schema.request import MAX_INPUTS, Input

DATA_ADDRESS = re.compile(r"(?i)\s*data:(?:(?:image|video)/|(?:[\w.+-]+/[\w.+-]+)?(?:;[^,]{0,200})?;base64,)")
OTHER_ADDRESS = re.compile(r"(?i)(?P<ours>upload://\S+|/v1/jobs/\w+/files/\S+)|https?://\S+|(?:s3|file)://.+")


def _input(number: int, given: str, modality: str | None) -> Input:
    """With no modality, a picture is never taken for a text, and nothing is fetched on a guess."""
    if modality:
        return Input(text=given) if modality == "text" else Input(url=given)
    if DATA_ADDRESS.match(given):
        return Input(url=given)
    address = OTHER_ADDRESS.fullmatch(given.strip())
    if address and (address["ours"] or address_kind(address[0]) in ("image", "video")):
        advice = 'give "image" or "video" to embed what is there, or "text" to embed its letters'
        raise JobError("invalid_request", f"modality: input {number} is the address of a picture or a video; {advice}")
    return Input(text=given)


def _encoded(vector: list[float], format: str) -> list[float] | str:
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode() if format == "base64" else vector


async def embed(call: ModelRequest, asked: EmbeddingRequest) -> dict[str, Any]:
    inputs = [_input(number, given, asked.modality) for number, given in enumerate(asked.input)]
    vectors: list[list[float]] = []
    warnings: list[str] = []
    tokens = 0
    for first in range(0, len(inputs), MAX_INPUTS):
        counted = f"counting from input {first}: " if first else ""
        try:
            result = await call.run("embed", inputs[first : first + MAX_INPUTS], {})
        except JobError as error:
            raise type(error)(error.code, counted + error.message) from error
        vectors += result["embeddings"]
        tokens += result.get("usage", {}).get("prompt_tokens", 0)
        warnings += [counted + warning for warning in result.get("warnings", ())]
        if asked.dimensions not in (None, size := len(vectors[0])):
            raise JobError("invalid_request", f"dimensions: {asked.model} gives {size}, and cannot be cut to another")
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, asked.encoding_format)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {"object": "list", "model": asked.model, "data": data, "usage": usage}
    return reply | ({"warnings": warnings} if warnings else {})
