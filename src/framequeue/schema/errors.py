"""Failures with a stable code and a message that a user can act on."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Shape = TypeVar("Shape", bound=BaseModel)


class JobError(Exception):
    """A fault of the request or its input: trying again would give the same answer."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class TransientError(JobError):
    """A fault of the surroundings, such as a store that is away: worth another try later."""


class SetupError(Exception):
    """The installation or its settings are wrong; the message says what to change."""


def explain(error: ValidationError, *root: str) -> str:
    """One line that names each wrong field."""
    faults = []
    for fault in error.errors(include_url=False):
        place = ".".join(str(step) for step in (*root, *fault["loc"]))
        reason = "unknown field" if fault["type"] == "extra_forbidden" else fault["msg"]
        reason = reason.removeprefix("Value error, ")
        faults.append(f"{place}: {reason}" if place else reason)
    return "; ".join(faults[:10])


def validated(shape: type[Shape], given: Any, *root: str, code: str = "invalid_request") -> Shape:
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        raise JobError(code, explain(error, *root)) from error
