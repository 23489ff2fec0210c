"""Deleting records, and counting the users of an upload."""

from collections.abc import Sequence

from pydantic import BaseModel

from framequeue.state.encoding import microseconds
from framequeue.state.jobs import JobRecord
from framequeue.state.script import Operation, as_is, each, optional


class Expired(BaseModel):
    hidden: list[JobRecord]  # Delete their files, and then call `drop_hidden`.
    packs: list[str]  # Those whose time is over.
    more: bool  # Whether more is due at once.


def hide(id: str) -> Operation[list[JobRecord] | None]:
    """Stops a job and hides it. Returns it if its files can go now, and None if Redis does not have it."""
    return Operation("retention.hide_job", optional(each(JobRecord.model_validate)), id=id)


def drop_hidden(records: Sequence[JobRecord]) -> Operation[None]:
    return Operation("retention.drop_hidden_jobs", as_is, ids=[record.id for record in records])


def expire(seconds: float, limit: int) -> Operation[Expired]:
    """Removes the batches and deliveries that ended more than `seconds` ago, and hides such jobs."""
    return Operation("retention.expire_records", Expired.model_validate, age=microseconds(seconds), limit=limit)


def use_file(file: str, user: str) -> Operation[bool]:
    """Notes that a job or a batch names the file. Returns False if the file is being deleted."""
    return Operation("retention.use_file", bool, file=file, user=user)


def file_users(file: str) -> Operation[list[str]]:
    return Operation("retention.file_users", lambda users: [x for x in users if x != "gone"], file=file)


def mark_gone(file: str, user_count: int) -> Operation[bool]:
    """Returns whether the file may be deleted, which it may not if it has gained a user since they were counted."""
    return Operation("retention.mark_file_gone", bool, file=file, user_count=user_count)
