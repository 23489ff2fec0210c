"""A job's `text` events, for readers that can only append."""

from framequeue.schema.errors import JobError


class TextStream:
    def __init__(self) -> None:
        self._text = ""
        self._given = ""

    def news(self, offset: int, text: str) -> str:
        """What to append. A job that starts again after a fault gives nothing until it has caught up."""
        self._text = self._text[:offset] + text
        if self._given.startswith(self._text):
            return ""
        if not self._text.startswith(self._given):
            raise _diverged()
        added, self._given = self._text[len(self._given) :], self._text
        return added

    def rest(self, whole: str) -> str:
        """What is left to append once the job has succeeded."""
        if not whole.startswith(self._given):
            raise _diverged()
        return self.news(0, whole)


def _diverged() -> JobError:
    return JobError("restarted", "the job started again after a fault, and wrote another text; send it again")
