"""The parameters of `generate`, `tokenize` and `detokenize`."""

from collections.abc import Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from framequeue.models.generation.params import SamplingParams, SeededParams
from framequeue.models.interface import InputKind, Params
from framequeue.schema.errors import JobError
from framequeue.schema.request import Input

PLACEHOLDER = "<image>"
CODES_A_PICTURE = 32
TOKENS_A_PICTURE = CODES_A_PICTURE + 2  # With the markers around them.
CODEBOOK_SIZE = 8192


def check_ids(index: int, ids: Sequence[int], codebook_size: int = CODEBOOK_SIZE) -> None:
    if len(ids) != CODES_A_PICTURE:
        raise JobError("invalid_input", f"input {index}: a picture has {CODES_A_PICTURE} ids, not {len(ids)}")
    if wrong := [code for code in ids if not 0 <= code < codebook_size]:
        raise JobError("invalid_input", f"input {index}: ids go from 0 to {codebook_size - 1}; {wrong[0]} is not one")


class TokenizeParams(Params):
    accepts: ClassVar[tuple[InputKind, ...]] = ("image",)


class DrawingParams(SeededParams):
    gives_pictures: ClassVar[bool] = True

    inline: bool = False

    @property
    def inlines_pictures(self) -> bool:
        return self.inline

    def check_inputs(self, inputs: Sequence[Input]) -> None:
        for index, given in enumerate(inputs):
            if given.image_ids:
                check_ids(index, given.image_ids)


class DetokenizeParams(DrawingParams):
    accepts: ClassVar[tuple[InputKind, ...]] = ("image_ids",)

    def check_inputs(self, inputs: Sequence[Input]) -> None:
        if not inputs:
            raise JobError("invalid_request", "inputs: give the image_ids of at least one picture")
        super().check_inputs(inputs)


class GenerateParams(DrawingParams, SamplingParams):
    accepts: ClassVar[tuple[InputKind, ...]] = ("image", "image_ids")

    prompt: str
    raw: bool = False
    num_beams: int = Field(1, ge=1, le=16)
    force_image: bool = False

    @model_validator(mode="after")
    def _room_for_the_picture(self) -> Self:
        if self.force_image and self.max_new_tokens < TOKENS_A_PICTURE:
            raise ValueError(f"a picture takes {TOKENS_A_PICTURE} tokens, and max_new_tokens is {self.max_new_tokens}")
        return self

    @property
    def beam_count(self) -> int:
        return self.num_beams

    def batch_places(self, rows: int) -> int:
        return self.num_beams

    def check_inputs(self, inputs: Sequence[Input]) -> None:
        if (count := self.prompt.count(PLACEHOLDER)) != len(inputs):
            message = f"the prompt needs one {PLACEHOLDER} for each picture; it has {count} for {len(inputs)}"
            raise JobError("invalid_input", message)
        super().check_inputs(inputs)
