"""/embeddings as `embed` jobs."""

import base64
from typing import Any

import numpy as np

from framequeue.api.compat.answering import Asking
from framequeue.api.openai.requests import EmbeddingRequest
from framequeue.jobs.errors import JobError
from framequeue.jobs.request import MAX_INPUTS, Input


def _encoded(vector: list[float], format: str) -> list[float] | str:
    return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode() if format == "base64" else vector


async def embed(asking: Asking, asked: EmbeddingRequest) -> dict[str, Any]:
    inputs = [Input(text=x) if asked.modality == "text" else Input(url=x) for x in asked.input]
    vectors: list[list[float]] = []
    warnings: list[str] = []
    for first in range(0, len(inputs), MAX_INPUTS):
        counted = f"counting from input {first}: " if first else ""
        try:
            result = await asking.run("embed", inputs[first : first + MAX_INPUTS], {})
        except JobError as error:
            raise type(error)(error.code, counted + error.message) from error
        vectors += result["embeddings"]
        warnings += [counted + warning for warning in result.get("warnings", ())]
        if asked.dimensions not in (None, size := len(vectors[0])):
            raise JobError("invalid_request", f"dimensions: {asked.model} gives {size}, and cannot be cut to another")
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, asked.encoding_format)}
        for index, vector in enumerate(vectors)
    ]
    uncounted = {"prompt_tokens": 0, "total_tokens": 0}  # Clients need the field, and `embed` counts no tokens.
    reply = {"object": "list", "model": asked.model, "data": data, "usage": uncounted}
    return reply | ({"warnings": warnings} if warnings else {})
