"""Small facts that all roles must agree on."""

from framequeue.state.script import Operation, as_is


def remember(name: str, value: str, seconds: int) -> Operation[str]:
    """Keeps a value for a while, unless the name already has one. Returns the one that stands."""
    return Operation("memos.remember", str, name=name, value=value, seconds=seconds)


def recall(name: str) -> Operation[str | None]:
    return Operation("memos.recall", as_is, name=name)


def forget(name: str) -> Operation[None]:
    return Operation("memos.forget", as_is, name=name)


def is_new_store(url: str) -> Operation[bool]:
    """Whether no role has ever seen a store there, and no job may be waiting for one."""
    return Operation("memos.is_new_store", bool, url=url)


def note_store(url: str) -> Operation[None]:
    return Operation("memos.note_store", as_is, url=url)
