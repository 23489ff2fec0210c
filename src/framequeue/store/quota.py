"""How many bytes each key keeps in the store. `retention.lua` holds the count.

A job's files are counted in its record, by the write that submits it. Any other bytes have a hold: those of an upload,
under its file's name, and those of a request that is still arriving, under an id.
"""

from dataclasses import dataclass

from framequeue.jobs.keys import Key
from framequeue.settings import DAY, Settings
from framequeue.store.records import Records, microseconds

# A request's files come before its job, and a large one may take this long to arrive.
SLOWEST_REQUEST_SECONDS = DAY


@dataclass
class Quota:
    records: Records
    key: str
    limit: int

    @classmethod
    def of(cls, key: Key, records: Records, settings: Settings) -> "Quota":
        return cls(records, key.name, key.max_stored_bytes or settings.max_stored_bytes)

    def hold(
        self,
        name: str,
        size: int,
        *,
        ahead: int = 0,
        seconds: float = SLOWEST_REQUEST_SECONDS,
        instead_of: str = "",
        once: str = "",
    ) -> int | None:
        """Sets `size` bytes aside, and up to `ahead` more. Gives how many, or None if there is no room.

        A hold only grows, until retention looks after `seconds` at what is really stored under its name.
        The hold `instead_of` is released. The files of a job with the idempotency key `once` do not count.
        """
        arguments = (self.key, name, size, ahead, self.limit, microseconds(seconds), instead_of, once)
        held: int | None = self.records.run("hold_bytes", *arguments)
        return held

    def release(self, name: str) -> None:
        self.records.run("release_bytes", name)
