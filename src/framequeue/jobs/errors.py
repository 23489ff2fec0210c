"""Failures with a stable code and a message that a user can act on."""


class JobError(Exception):
    """A fault of the request or its input: trying again would give the same answer."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class PassingError(JobError):
    """A fault of the surroundings, such as a store that is away: worth another try later."""
