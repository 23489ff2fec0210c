"""`--finish-by` and `--since`, as people type them. A time with no zone is on this machine's clock."""

import re
from datetime import datetime, time, timedelta

from framequeue.schema.errors import SetupError


def _span(text: str) -> timedelta | None:
    units = {"days": "d", "hours": "h", "minutes": "m(?:in)?", "seconds": "s"}
    form = "".join(rf"(?:(?P<{name}>\d+(?:\.\d+)?) ?{unit})? ?" for name, unit in units.items())
    found = re.fullmatch(form, text.strip().lower())
    if not (found and any(found.groups())):
        return None
    return timedelta(**{name: float(count) for name, count in found.groupdict("0").items()})


def parse_since(text: str, now: datetime) -> datetime:
    try:
        span = _span(text)
        return datetime.fromisoformat(text.strip()).astimezone() if span is None else now - span
    except (ValueError, OverflowError):
        raise SetupError(f"--since takes 30m, 8h, 2d, 2031-05-17 or 2031-05-17T07:00, not {text!r}") from None


def parse_deadline(text: str, now: datetime) -> datetime:
    """A time of day is its next coming on this machine's clock, across a change to or from summer time too."""
    words = text.strip().lower()
    try:
        if (span := _span(text)) is not None:
            moment = (now + span).astimezone()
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
