"""What a model is to the worker."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from framequeue.backends.base import Array, Backend
from framequeue.catalog import Entry
from framequeue.schema.errors import JobError
from framequeue.schema.media import FrameChoice, Kind, Sampling
from framequeue.schema.request import MAX_FPS, MAX_FRAMES, Input

Resample = Literal["bicubic", "bilinear", "lanczos"]
InputKind = Kind | Literal["image_ids"]
Result = dict[str, Any]
Item = TypeVar("Item")


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """That many, from the first to the last. Some repeat if there are too few."""
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


class Params(BaseModel):
    """The parameters of every task. A task with more of them subclasses this."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    accepts: ClassVar[tuple[InputKind, ...]] = ("image", "video")
    takes_videos_singly: ClassVar[bool] = False  # Among several inputs, an animation is then its first frame.
    gives_pictures: ClassVar[bool] = False  # A batch refuses such a task, since its output has no place for them.
    # For each parameter whose default has changed, or that is new and changes results: how the task behaved before.
    # A batch's output from that time goes on with these.
    earlier_defaults: ClassVar[Mapping[str, Any]] = {"sampling": "exact"}

    frames: int = Field(10, ge=1, le=MAX_FRAMES)
    fps: float | None = Field(None, gt=0, le=MAX_FPS)
    start: float = Field(0, ge=0)
    end: float | None = None
    sampling: Sampling = "auto"
    segments: Literal["shots"] | None = None
    segment_seconds: float | None = Field(None, ge=0.01)
    resample: Resample | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """A class that declares such a parameter again has a default of its own, which has not changed."""
        super().__pydantic_init_subclass__(**options)
        own = cls.earlier_defaults.keys() & inspect.get_annotations(cls)
        if own and "earlier_defaults" not in vars(cls):
            cls.earlier_defaults = {name: value for name, value in cls.earlier_defaults.items() if name not in own}

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"end ({self.end:g}) must be after start ({self.start:g})")
        return self

    @model_validator(mode="after")
    def _counted_one_way(self) -> Self:
        if self.fps is not None and {"fps", "frames"} <= self.model_fields_set:
            raise ValueError("give either frames or fps")
        return self

    @property
    def frame_choice(self) -> FrameChoice:
        return FrameChoice(**{field.name: getattr(self, field.name) for field in fields(FrameChoice)})

    @property
    def is_segmented(self) -> bool:
        return self.frame_choice.is_segmented

    @property
    def picture_zoom(self) -> int:
        """By how much a picture is wanted larger than the model's `size`."""
        return 1

    @property
    def inlines_pictures(self) -> bool:
        """Whether the result holds its pictures as data addresses, and not as addresses to fetch."""
        return False

    def check_inputs(self, inputs: Sequence[Input]) -> None:
        """Raises a `JobError`, at submit, if the job's inputs do not go with these parameters."""
        if not inputs:
            raise JobError("invalid_request", "inputs: give at least one file, address or text")

    def batch_places(self, rows: int) -> int:
        """How much of the model's batch size a request of so many pictures, frames and texts takes."""
        return rows

    def finish(self, result: Result) -> Result:
        """A last look at a job's whole result, its `segments` included. It runs outside the model's process."""
        return result


@dataclass(frozen=True)
class Frames:
    """A picture, or the sampled frames of a video."""

    kind: Kind
    pixels: Array  # Read-only uint8 [frames, height, width, 3]: upright sRGB at the model's size.
    times: list[float] | None
    span: tuple[float, float] | None = None  # The start and end of the part of the video that they stand for.


@dataclass(frozen=True)
class ImageIds:
    """A picture as the ids that a model has given it."""

    kind: ClassVar = "image_ids"
    ids: list[int]


@dataclass(frozen=True)
class Request:
    """One job, or one segment of a job's video."""

    task: str
    params: Any  # An instance of the task's `Params` class.
    inputs: list[Frames | ImageIds | str]

    @property
    def media(self) -> list[Frames]:
        """The inputs that have pixels."""
        return [given for given in self.inputs if isinstance(given, Frames)]


@dataclass(frozen=True)
class Unfinished:
    """Given by `run` for an item that needs more steps. The next batch has it again, unless its job has ended."""

    text: str = ""  # All of the answer so far, for clients that follow the job's events.


class Model(ABC):
    """The API imports subclasses to check parameters, so heavy imports belong inside `load`."""

    tasks: ClassVar[Mapping[str, type[Params]]]

    # How pictures are shown to the model. `load` may change these.
    size: tuple[int, int] = (224, 224)
    keeps_shape = False  # Not squashed to `size`, but shrunk only as far as still covers it.
    resample: Resample = "bicubic"

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.facts: dict[str, Any] = {}  # Shown by /v1/models.

    def load(self, backend: Backend) -> None:  # noqa: B027
        """Called once, before any job."""

    def prepare(self, request: Request) -> Any:
        """Turns one request into an item for `run`. An error here fails that job only."""
        return request

    @abstractmethod
    def run(self, batch: list[Any]) -> Sequence[Result | Unfinished | JobError]:
        """Returns one answer for each item, in order. A result holds JSON values, NumPy arrays or Pillow images.

        If it raises, it is called again on each half of the items, so it must be safe to repeat. NaN or infinity in a
        result fails that job. For `embed`, a result is `{"embeddings": [...]}`, with one vector for each input, all of
        one length.
        """
