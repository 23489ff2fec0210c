"""One turn of a conversation: its pictures are encoded, its answer is written, and new pictures are drawn."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from framequeue.models.interface import Result, Unfinished
from framequeue.schema.errors import JobError

if TYPE_CHECKING:
    from framequeue.models.generation.prompt import Prompt
    from framequeue.models.generation.scheduler import Generation, Reply


@dataclass(eq=False)
class Turn:
    prompt: "Prompt"
    job: "Generation | None" = None  # Until its answer is written.
    text: str = ""
    result: Result | JobError = field(default_factory=dict)  # Without its pictures.

    seed: int = 0
    wanted: list[list[int]] | None = None  # The codes to draw, if its task draws.
    images: list[Any] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    beside: set["Generation"] = field(default_factory=set)  # The answers still being written when its own ended.

    @property
    def undrawn(self) -> list[list[int]]:
        return (self.wanted or [])[len(self.images) :]

    def give_up_picture(self, error: Exception) -> None:
        self.warnings.append(f"picture {len(self.images)} could not be drawn: {type(error).__name__}: {error}")
        self.images.append(None)

    def reply(self) -> "Reply":
        if isinstance(self.result, JobError):
            return self.result
        if self.job or self.undrawn:
            return Unfinished(self.text)
        if self.wanted is None:
            return self.result
        if not (self.result or any(self.images)):  # It has no text, and so nothing to show.
            return JobError("model_error", self.warnings[0])
        return self.result | {"images": self.images, "warnings": self.warnings}
