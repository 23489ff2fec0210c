"""One line of `doctor`'s report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "fault"]
    area: str
    text: str
    advice: str = ""
