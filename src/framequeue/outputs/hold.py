"""One batch at a time in an output. The hold is a file there, so that other services see it too."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO

from pydantic import BaseModel, ValidationError

from framequeue.schema.errors import JobError
from framequeue.schema.formatting import duration
from framequeue.storage.driver import ABSENT, Driver, FileChanged
from framequeue.threads import in_background

HOLD = ".hold.json"
RENEWALS = 4  # In the time that a hold lasts.
POLL_SECONDS = 0.25
PATIENCE_SECONDS = 30  # The longest wait for another service's hold.
# Where each renewal leaves a version behind, a hold lasts for a share of the time that it has been held.
SHARE_OF_AGE, LONGEST_SECONDS = 0.25, 600


class Holder(BaseModel):
    batch: str
    seconds: float
    nonce: str  # An ETag changes only with the content.


def wait_until_free(location: Driver, is_ours: Callable[[str], bool]) -> str:
    """Waits for a dead batch's hold to lapse, and refuses when a living one renews its own. Returns the file's version.

    Between the batches of one service, Redis has decided already.
    """
    first_seen, since = None, time.monotonic()
    while opened := location.open(HOLD):
        try:
            with opened.file:
                holder = Holder.model_validate_json(opened.file.read())
        except ValidationError:
            return opened.version
        left = holder.seconds - max(opened.age, time.monotonic() - since)
        if is_ours(holder.batch) or left < 0:
            return opened.version
        busy = f"the output is busy with {holder.batch}, of another service"
        if (first_seen := first_seen or opened.version) != opened.version:
            raise JobError("output_busy", busy)
        if left > PATIENCE_SECONDS:
            raise JobError("output_busy", f"{busy}; if that has died, the output is free in {duration(left)}")
        time.sleep(POLL_SECONDS)
    return ABSENT


def lengthened(seconds: float, age: float) -> float:
    return max(seconds, min(SHARE_OF_AGE * age, LONGEST_SECONDS))


class Hold:
    def __init__(self, location: Driver, batch: str, seconds: float, is_ours: Callable[[str], bool]) -> None:
        self._location = location
        self._holder = Holder(batch=batch, seconds=seconds, nonce="")
        self._version = wait_until_free(location, is_ours)
        self._released = threading.Event()
        self._least_seconds, self._since = seconds, time.monotonic()
        self._renew()
        if not location.honours_conditions(HOLD, self._content()):
            location.delete(HOLD)
            message = (
                f"the server of {location.url} ignores If-Match or If-None-Match, so rows could be lost or doubled"
            )
            raise JobError("output_unsafe", f"{message}; write to a folder or another server")
        self._renewing = in_background(self._renew_until_released)

    def check(self) -> None:
        if self._renewing.done():
            self._renewing.result()
            raise FileChanged.of(self._location.url + HOLD)

    def release(self) -> None:
        self._released.set()
        self._renewing.exception()
        with suppress(JobError):
            if opened := self._location.open(HOLD):
                opened.file.close()
                if opened.version == self._version:
                    self._location.delete(HOLD)

    def _content(self) -> bytes:
        return self._holder.model_dump_json().encode()

    def _renew(self) -> None:
        self._holder.nonce = secrets.token_hex(8)
        if self._location.keeps_versions:
            self._holder.seconds = lengthened(self._least_seconds, time.monotonic() - self._since)
        self._version = self._location.write(HOLD, BytesIO(self._content()), self._version)

    def _renew_until_released(self) -> None:
        """Returns early if the hold has been lost."""
        while not self._released.wait(self._holder.seconds / RENEWALS):
            try:
                self._renew()
            except JobError as error:  # A store that is away will stop the batch's own next write.
                if isinstance(error, FileChanged) or error.code == "input_not_found":
                    return
