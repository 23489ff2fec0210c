"""`--since`"""

import re
from datetime import datetime, timedelta

from framequeue.jobs.errors import SetupError


def parse_since(text: str, now: datetime) -> datetime:
    """A time with no zone is on this machine's clock."""
    span = re.fullmatch(
        "".join(rf"(?:(\d+(?:\.\d+)?) ?{unit})? ?" for unit in ("d", "h", "m(?:in)?", "s")), text.strip().lower()
    )
    try:
        if span and any(span.groups()):
            days, hours, minutes, seconds = (float(part or 0) for part in span.groups())
            return now - timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise SetupError(f"--since takes 30m, 8h, 2d, 2031-05-17 or 2031-05-17T07:00, not {text!r}") from None
