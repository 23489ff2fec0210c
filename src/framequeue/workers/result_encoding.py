"""A model's result as JSON, unless it holds what would pass for an answer and spoil whatever reads it."""

import dataclasses
import io
import math
from typing import Any

import numpy as np
import orjson
from PIL import Image

from framequeue.models import Unfinished
from framequeue.schema.errors import JobError
from framequeue.storage.results import inline_picture
from framequeue.workers.messages import Answer
from framequeue.workers.model_errors import model_fault

PNG_EFFORT = 3  # Of 9. The device waits meanwhile.


def encode_answer(result: Any, embedding_size: int | None) -> Answer:
    """`embedding_size` is the length that the model has declared for its `embeddings`, if it has."""
    if isinstance(result, Unfinished):
        return result
    if isinstance(result, JobError):
        return model_fault(result)
    if not isinstance(result, dict):
        raise TypeError(f"`run` must give a dict for each item, not a {type(result).__name__}")
    encoded = orjson.dumps(result, default=_plain, option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes NaN and infinity as null, so most results need no search.
    if b"null" in encoded and (place := _first_non_finite(result)) is not None:
        return JobError("model_error", f"the model gave NaN or infinity in result{place}")
    for index, vector in enumerate(result.get("embeddings", ()) if embedding_size else ()):
        if (shape := list(np.shape(vector))) != [embedding_size]:
            message = f"the model gave result.embeddings[{index}] the shape {shape}, and not [{embedding_size}]"
            return JobError("model_error", message)
    return encoded


def _plain(value: Any) -> Any:
    """For pictures, and the arrays that orjson does not take itself because they are not contiguous."""
    if not isinstance(value, Image.Image):
        return value.tolist()
    value.save(png := io.BytesIO(), "PNG", compress_level=PNG_EFFORT)
    return orjson.Fragment(inline_picture(png.getvalue()))


def _first_non_finite(value: Any) -> str | None:
    """The way to it from `value`, such as `.labels[2].score`."""
    if isinstance(value, float | np.floating):
        return None if math.isfinite(value) else ""
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if (place := _first_non_finite(part)) is not None:
                return f".{key}{place}" if isinstance(value, dict) else f"[{key}]{place}"
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and np.isfinite(value).all():
        return None
    if hasattr(value, "tolist"):
        return _first_non_finite(value.tolist())
    if dataclasses.is_dataclass(value):
        return _first_non_finite({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return None
