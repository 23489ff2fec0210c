"""The parameters of `caption` and `score`, and of any task that samples."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StringConstraints, field_validator

from framequeue.models.generation.chat import Message, check_messages
from framequeue.models.interface import Params
from framequeue.schema.errors import JobError
from framequeue.schema.request import Input

FRAMES_A_PLACE = 10

Text = Annotated[str, StringConstraints(min_length=1)]


class PromptParams(Params):
    takes_videos_singly: ClassVar[bool] = True
    earlier_defaults: ClassVar[Mapping[str, Any]] = {**Params.earlier_defaults, "length": "long"}

    prompt: str | None = None
    length: Literal["short", "long"] = "short"  # Of the description that is asked for when there is no prompt.
    max_tiles: int = Field(1, ge=1, le=64)

    @property
    def picture_zoom(self) -> int:
        return math.ceil(math.sqrt(self.max_tiles))

    def batch_places(self, rows: int) -> int:
        """A step is limited by its number of answers, so an ordinary video counts as one, like a picture."""
        return max(1, math.ceil(rows / FRAMES_A_PLACE))


class SeededParams(Params):
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    def chosen_seed(self) -> int:
        return secrets.randbits(63) if self.seed is None else self.seed


class SamplingParams(SeededParams):
    max_new_tokens: int = Field(256, ge=1)
    temperature: float = Field(0, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    no_repeat_ngram_size: int = Field(0, ge=0)
    stop: list[Text] = Field([], max_length=64)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def beam_count(self) -> int:
        return 1


class CaptionParams(SamplingParams, PromptParams):
    messages: list[Message] | None = Field(None, min_length=1)

    def check_inputs(self, inputs: Sequence[Input]) -> None:
        if self.messages is None:
            return super().check_inputs(inputs)
        if self.prompt is not None:
            raise JobError("invalid_params", "give either prompt or messages")
        return check_messages(self.messages, len(inputs))


class ScoreParams(PromptParams):
    continuations: list[Text] = Field(min_length=1, max_length=1024)
