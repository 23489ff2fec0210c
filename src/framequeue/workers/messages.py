"""What passes between a worker and its model's process."""

from typing import Any, NamedTuple

from framequeue.models.interface import ImageIds, Params, Resample, Unfinished
from framequeue.sandbox.messages import FrameBlock
from framequeue.schema.errors import JobError


class LoadedModel(NamedTuple):
    size: tuple[int, int]
    keeps_shape: bool
    resample: Resample
    facts: dict[str, Any]
    weights: str


ModelInput = FrameBlock | ImageIds | str


class Work(NamedTuple):
    """What the model's process makes one `Request` of."""

    task: str
    params: Params
    inputs: list[ModelInput]


Answer = bytes | Unfinished | JobError
