"""`--finish-by`"""

import re
from datetime import datetime, time, timedelta

from framequeue.jobs.errors import SetupError


def parse_deadline(text: str, now: datetime) -> datetime:
    """A time of day is its next coming on this machine's clock, across a change to or from summer time too."""
    words = text.strip().lower()
    try:
        if span := re.fullmatch(r"(?:(\d+(?:\.\d+)?) ?h)? ?(?:(\d+) ?m(?:in)?)? ?(?:(\d+) ?s)?", words):
            hours, minutes, seconds = (float(part or 0) for part in span.groups())
            moment = (now + timedelta(hours=hours, minutes=minutes, seconds=seconds)).astimezone()
        elif clock := re.fullmatch(r"(\d{1,2})(?:[:.](\d\d))?(?::(\d\d))? ?([ap]m)?", words):
            moment = _next(_time_of_day(*clock.groups()), now)
        else:
            moment = datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise SetupError(f"--finish-by takes 07:00, 7am, 8h30m or 2031-05-17T07:00, not {text!r}") from None
    if moment <= now:
        raise SetupError(f"--finish-by {text} has passed")
    return moment


def _time_of_day(hour: str, minute: str | None, second: str | None, half: str | None) -> time:
    if not (minute or half) or (half and not 1 <= int(hour) <= 12):
        raise ValueError
    return time(int(hour) % 12 + 12 * (half == "pm") if half else int(hour), int(minute or 0), int(second or 0))


def _next(clock: time, now: datetime) -> datetime:
    days = (now.astimezone().date() + timedelta(days=ahead) for ahead in (0, 1))
    return next(moment for day in days if (moment := datetime.combine(day, clock).astimezone()) > now)
