"""How many bytes each key keeps in the store.

A job's files are counted in its record, by the write that submits it. Any other bytes have a reservation: those of an
upload, under its file's name, and those of a request that is still arriving, under an id.
"""

from typing import NamedTuple

from framequeue.settings import DAY
from framequeue.state.encoding import microseconds
from framequeue.state.script import Operation, as_is

# A request's files come before its job, and a large one may take this long to arrive.
SLOWEST_REQUEST_SECONDS = DAY


class Quota(NamedTuple):
    key: str
    limit: int

    def reserve(
        self, name: str, size: int, seconds: float, *, ahead: int = 0, instead_of: str = "", idempotency_key: str = ""
    ) -> Operation[int | None]:
        """Sets `size` bytes aside, and up to `ahead` more. Returns how many, or None if there is no room.

        A reservation only grows, until retention corrects it after `seconds`. The one named `instead_of` is released.
        The files of an earlier job with the same `idempotency_key` do not count.
        """
        arguments = self._asdict() | {"name": name, "size": size, "ahead": ahead, "lasts": microseconds(seconds)}
        arguments |= {"instead_of": instead_of, "idempotency_key": idempotency_key}
        return Operation("quota.reserve_bytes", as_is, **arguments)


def release(name: str) -> Operation[None]:
    return Operation("quota.release_bytes", as_is, name=name)


def due_reservations() -> Operation[list[str]]:
    return Operation("quota.due_reservations", list)


def correct(name: str, size: int, seconds: float) -> Operation[None]:
    """Sets a reservation that is due to what the store really has under its name, for another `seconds`."""
    return Operation("quota.correct_reservation", as_is, name=name, size=size, lasts=microseconds(seconds))
