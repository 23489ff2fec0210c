"""A conversation in place of a prompt."""

from collections.abc import Callable
from itertools import groupby
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from framequeue.schema.errors import JobError


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid")

    role: Literal["system", "user", "assistant"]
    content: list[str | StrictInt] = Field(min_length=1)  # Texts, and inputs by their index.

    def escaped(self, escape: Callable[[str], str]) -> "Message":
        """Texts that meet are joined first, or two halves could spell a marker."""
        content: list[str | int] = []
        for is_text, run in groupby(self.content, lambda part: isinstance(part, str)):
            parts = list(run)
            content += [escape("\n".join(map(str, parts)))] if is_text else parts
        return Message(role=self.role, content=content)


def check_messages(messages: list[Message], inputs: int) -> None:
    if [part for message in messages for part in message.content if isinstance(part, int)] != list(range(inputs)):
        raise JobError("invalid_params", f"messages must name each of the {inputs} inputs once, in order, from 0")
    if messages[-1].role != "user":
        raise JobError("invalid_params", "the last of the messages must be the user's")
