"""The API keys."""

import hashlib
import secrets
from datetime import UTC, datetime

from framequeue.schema.errors import JobError
from framequeue.schema.keys import OPERATOR, SECRET_PREFIX, Key, KeyRequest, NewKey
from framequeue.state.encoding import FORMAT, check_format, new_token
from framequeue.state.script import Operation


def digest(secret: bytes) -> str:
    """A secret is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


class StoredKey(Key):
    v: int = FORMAT
    digest: str


def _read(text: str) -> StoredKey:
    key = StoredKey.model_validate_json(text)
    check_format(f"the key {key.name}", key.v)
    return key


def create(request: KeyRequest, *, replace: bool = False) -> Operation[NewKey]:
    """A key that replaces another has its jobs."""
    if request.name == OPERATOR:
        raise JobError("name_taken", f"{OPERATOR} is the name of FRAMEQUEUE_KEY; choose another")
    key = NewKey(**dict(request), created_at=datetime.now(UTC), secret=SECRET_PREFIX + secrets.token_hex(32))
    stored = StoredKey(**dict(key), digest=digest(key.secret.encode())).model_dump_json()

    def read(reply: dict[str, bool]) -> NewKey:
        if not reply["created"]:
            raise JobError("name_taken", f"there is a key {key.name}; `replace` gives it a new secret and grants")
        return key

    return Operation("keys.create_key", read, call=new_token(), name=key.name, key=stored, replace=replace)


def revoke(name: str) -> Operation[Key]:
    def read(found: list[str]) -> Key:
        if not found:
            raise JobError("not_found", f"there is no key {name!r}")
        return Key(**dict(_read(found[0])))

    return Operation("keys.revoke_key", read, call=new_token(), name=name, at=datetime.now(UTC).isoformat())


def by_name() -> Operation[dict[str, StoredKey]]:
    """All of them, in order, the revoked ones too."""
    return Operation(
        "keys.list_keys", lambda found: {x.name: x for x in sorted(map(_read, found), key=lambda x: x.name)}
    )


def valid(name: str) -> Operation[Key]:
    """For work that goes on in a key's name. Raises if the key has been revoked."""

    def read(stored: str | None) -> Key:
        if name == OPERATOR:
            return Key(name=name)
        if not stored or (key := _read(stored)).revoked_at:
            raise JobError("key_revoked", f"the key {name} has been revoked")
        return key

    return Operation("keys.get_key", read, name=name)
