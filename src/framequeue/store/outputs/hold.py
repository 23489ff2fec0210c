"""One batch at a time in an output. The hold is a file there, so that other services see it too."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO

from pydantic import BaseModel, ValidationError

from framequeue.jobs.errors import JobError
from framequeue.store.blobs import Changed
from framequeue.store.places import ABSENT, Place

HOLD = ".hold.json"
RENEWALS = 4  # In the time that a hold lasts.
POLL_SECONDS = 0.25


class Holder(BaseModel):
    batch: str
    seconds: float
    nonce: str  # An ETag changes only with the content.


def wait_until_free(place: Place, is_ours: Callable[[str], bool]) -> str:
    """Sits out a dead batch's hold, and refuses at a living one's next renewal. Gives the file's version.

    Between the batches of one service, Redis has decided already.
    """
    first_seen, since = None, time.monotonic()
    while opened := place.open(HOLD):
        try:
            with opened.file:
                holder = Holder.model_validate_json(opened.file.read())
        except ValidationError:
            return opened.version
        if is_ours(holder.batch) or max(opened.age, time.monotonic() - since) > holder.seconds:
            return opened.version
        if (first_seen := first_seen or opened.version) != opened.version:
            raise JobError("output_busy", f"the output is busy with {holder.batch}, of another service")
        time.sleep(POLL_SECONDS)
    return ABSENT


class Hold:
    def __init__(self, place: Place, batch: str, seconds: float, is_ours: Callable[[str], bool]) -> None:
        self._place = place
        self._holder = Holder(batch=batch, seconds=seconds, nonce="")
        self._version = wait_until_free(place, is_ours)
        self._lost = False
        self._released = threading.Event()
        self._renew()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def check(self) -> None:
        if self._lost:
            raise Changed.of(self._place.url + HOLD)

    def release(self) -> None:
        self._released.set()
        self._keeper.join()
        with suppress(JobError):
            if opened := self._place.open(HOLD):
                opened.file.close()
                if opened.version == self._version:
                    self._place.delete(HOLD)

    def _renew(self) -> None:
        self._holder.nonce = secrets.token_hex(8)
        self._version = self._place.write(HOLD, BytesIO(self._holder.model_dump_json().encode()), self._version)

    def _keep(self) -> None:
        while not (self._lost or self._released.wait(self._holder.seconds / RENEWALS)):
            try:
                self._renew()
            except JobError as error:  # A store that is away will stop the batch's own next write.
                self._lost = isinstance(error, Changed) or error.code == "input_not_found"
