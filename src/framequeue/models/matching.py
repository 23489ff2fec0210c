"""`embed` and `classify`, for any model that puts pictures and text in one vector space."""

from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, StringConstraints, field_validator, model_validator

from framequeue.backends.base import Array
from framequeue.models.interface import Frames, Params, Result
from framequeue.schema.media import Kind

MAX_PROMPT_CHARACTERS = 2**22


class MatchingParams(Params):
    keep_punctuation: bool = False


class EmbedParams(MatchingParams):
    accepts: ClassVar[tuple[Kind, ...]] = ("image", "video", "text")


class ClassifyParams(MatchingParams):
    labels: list[Annotated[str, StringConstraints(pattern=r"\S")]] = Field(min_length=1, max_length=4096)
    template: str = "a photo of {}."
    top_k: int | None = Field(None, ge=1)

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        seen = set()
        for label in labels:
            if label in seen:
                raise ValueError(f"{label!r} is there twice, which would halve its score")
            seen.add(label)
        return labels

    @field_validator("template")
    @classmethod
    def _has_a_place(cls, template: str) -> str:
        if "{}" not in template:
            raise ValueError("it needs {} where the label goes")
        return template

    @model_validator(mode="after")
    def _prompts_fit(self) -> Self:
        size = len(self.template) * len(self.labels) + self.template.count("{}") * sum(map(len, self.labels))
        if size > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"the labels, each in its template, may come to {MAX_PROMPT_CHARACTERS} characters")
        return self

    @property
    def prompts(self) -> list[str]:
        return [self.template.replace("{}", label) for label in self.labels]

    def finish(self, result: Result) -> Result:
        """Lets a video's peaks cover its segments' frames too, and only then cuts to `top_k`."""
        segments = result.get("segments", [])
        overall = {row["label"]: row for row in result["labels"][0]}
        for segment in segments:
            for row in segment["labels"][0]:
                if row["peak"] > overall[row["label"]]["peak"]:
                    overall[row["label"]].update(peak=row["peak"], peak_time=row["peak_time"])
        for part in (result, *segments):
            part["labels"] = [ranking[: self.top_k] for ranking in part["labels"]]
        return result


def unit(vectors: Array) -> Array:
    vectors = vectors.astype(np.float32)
    normalised: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return normalised


def pooled(frame_vectors: Array) -> Array:
    return unit(frame_vectors.mean(axis=0))


def _sigmoid(logits: Array) -> Array:
    probabilities: Array = np.exp(-np.logaddexp(0, -logits))
    return probabilities


def rank(labels: list[str], shown: Frames, logits: Array, frame_logits: Array) -> list[Result]:
    """Best first. `logits` are those of the whole input; `frame_logits` has a row for each frame."""
    weights = np.exp(logits - logits.max())
    scores, matches = weights / weights.sum(), _sigmoid(logits)
    peaks, peak_frames = _sigmoid(frame_logits.max(axis=0)), frame_logits.argmax(axis=0)
    ranking = []
    for index in np.argsort(-logits, kind="stable"):
        row = {"label": labels[index], "score": scores[index], "match": matches[index]}
        if shown.times is not None:
            row.update(peak=peaks[index], peak_time=shown.times[peak_frames[index]])
        elif shown.kind == "video":
            row.update(peak=peaks[index], peak_time=None, peak_frame=peak_frames[index])
        ranking.append(row)
    return ranking
