"""The API keys in Redis: the hash fq:keys, by name. A revoked key stays, so that its name is not given away."""

import hashlib
import secrets
from datetime import UTC, datetime

from framequeue.jobs.errors import JobError
from framequeue.jobs.keys import OPERATOR, SECRET_PREFIX, Key, KeyRequest, NewKey
from framequeue.store.records import FORMAT, Records, check_format

TABLE = "fq:keys"
# Writes a key only if it is still as it was read, so that a repeated call undoes nothing that came in between.
SWAP = """
if (redis.call('HGET', KEYS[1], ARGV[1]) or '') == ARGV[2] then redis.call('HSET', KEYS[1], ARGV[1], ARGV[3]) end
return redis.call('HGET', KEYS[1], ARGV[1])
"""


def digest(secret: bytes) -> str:
    """A secret is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


class StoredKey(Key):
    v: int = FORMAT
    digest: str


def _read(text: bytes) -> StoredKey:
    key = StoredKey.model_validate_json(text)
    check_format(f"the key {key.name}", key.v)
    return key


class Keys:
    def __init__(self, records: Records) -> None:
        self._redis = records.redis
        self._swap = records.redis.register_script(SWAP)

    def create(self, request: KeyRequest, *, replace: bool = False) -> NewKey:
        """A key that replaces another has its jobs."""
        if request.name == OPERATOR:
            raise JobError("name_taken", f"{OPERATOR} is the name of FRAMEQUEUE_KEY; choose another")
        key = NewKey(**dict(request), created_at=datetime.now(UTC), secret=SECRET_PREFIX + secrets.token_hex(32))
        stored = StoredKey(**dict(key), digest=digest(key.secret.encode()))
        before = self._redis.hget(TABLE, key.name) if replace else None
        if _read(self._swap([TABLE], [key.name, before or "", stored.model_dump_json()])).digest == stored.digest:
            return key
        if replace:
            raise JobError("name_taken", f"someone else has changed the key {key.name} meanwhile; try again")
        raise JobError("name_taken", f"there is a key {key.name}; `replace` gives it a new secret and grants")

    def revoke(self, name: str) -> Key:
        if (before := self._redis.hget(TABLE, name)) is None:
            raise JobError("not_found", f"there is no key {name!r}")
        key = _read(before)
        key.revoked_at = key.revoked_at or datetime.now(UTC)
        self._swap([TABLE], [name, before, key.model_dump_json()])  # One that has been replaced since is as dead.
        return Key(**dict(key))

    def all(self) -> dict[str, StoredKey]:
        return {key.name: key for key in sorted(map(_read, self._redis.hvals(TABLE)), key=lambda key: key.name)}

    def live(self, name: str) -> Key:
        """For work that goes on in a key's name."""
        if name == OPERATOR:
            return Key(name=name)
        if (stored := self._redis.hget(TABLE, name)) is None or (key := _read(stored)).revoked_at:
            raise JobError("key_revoked", f"the key {name} has been revoked")
        return key
