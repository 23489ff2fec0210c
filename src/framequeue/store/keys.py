"""The API keys in Redis: the hash fq:keys, by name. A revoked key stays, so that its name is not given away."""

import hashlib
import secrets
from datetime import UTC, datetime

from framequeue.jobs.errors import JobError
from framequeue.jobs.keys import OPERATOR, SECRET_PREFIX, Key, KeyRequest, NewKey
from framequeue.store.records import FORMAT, Records, check_format

TABLE = "fq:keys"


def digest(secret: bytes) -> str:
    """A secret is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


class StoredKey(Key):
    v: int = FORMAT
    digest: str


class Keys:
    def __init__(self, records: Records) -> None:
        self._redis = records.redis

    def create(self, request: KeyRequest, *, replace: bool = False) -> NewKey:
        """A key that replaces another has its jobs."""
        if request.name == OPERATOR:
            raise JobError("name_taken", f"{OPERATOR} is the name of FRAMEQUEUE_KEY; choose another")
        key = NewKey(**dict(request), created_at=datetime.now(UTC), secret=SECRET_PREFIX + secrets.token_hex(32))
        stored = StoredKey(**dict(key), digest=digest(key.secret.encode())).model_dump_json()
        if replace:
            self._redis.hset(TABLE, key.name, stored)
        elif not self._redis.hsetnx(TABLE, key.name, stored):
            raise JobError("name_taken", f"there is a key {key.name}; `replace` gives it a new secret and grants")
        return key

    def revoke(self, name: str) -> Key:
        if (key := self.all().get(name)) is None:
            raise JobError("not_found", f"there is no key {name!r}")
        key.revoked_at = key.revoked_at or datetime.now(UTC)
        self._redis.hset(TABLE, name, key.model_dump_json())
        return Key(**dict(key))

    def all(self) -> dict[str, StoredKey]:
        keys = [StoredKey.model_validate_json(text) for text in self._redis.hvals(TABLE)]
        for key in keys:
            check_format(f"the key {key.name}", key.v)
        return {key.name: key for key in sorted(keys, key=lambda key: key.name)}

    def live(self, name: str) -> Key:
        """For work that goes on in a key's name."""
        key = Key(name=name) if name == OPERATOR else self.all().get(name)
        if key is None or key.revoked_at:
            raise JobError("key_revoked", f"the key {name} has been revoked")
        return key
