"""Which buckets and folders a key may name. The service's own files are closed to every key."""

import copy
import posixpath

from framequeue.schema.errors import JobError
from framequeue.schema.keys import OPERATOR, Key
from framequeue.settings import Settings
from framequeue.storage.blobs import AREAS


def _as_a_server_may_read(url: str) -> str:
    """Some S3 servers resolve `..` and `//` in a key. Ends with a slash, so that a prefix matches whole names."""
    scheme, _, path = url.partition("://")
    return f"{scheme.lower()}://{posixpath.normpath(path)}/"


class Grants:
    def __init__(self, key: Key, settings: Settings, store_url: str) -> None:
        self.key = key
        data = settings.data.as_uri()
        self._own = tuple(f"{data}/{name}/" for name in ("valkey", "serve.json", "serve.log"))
        elsewhere = settings.input_s3_endpoint_url not in (None, settings.s3_endpoint_url)
        # On another server, a bucket of the same name is the user's own.
        self._store = None if elsewhere and store_url.startswith("s3:") else _as_a_server_may_read(store_url)
        self._own += tuple(f"{self._store}{area}/" for area in AREAS if self._store)

    def for_key(self, key: Key) -> "Grants":
        grants = copy.copy(self)
        grants.key = key
        return grants

    def is_own(self, url: str) -> bool:
        return _as_a_server_may_read(url).startswith(self._own)

    def check(self, url: str, *, write: bool = False) -> None:
        """For an S3 address, or the address of a file whose links are resolved."""
        resolved = _as_a_server_may_read(url)
        if resolved.startswith(self._own) or (write and resolved == self._store):
            raise JobError("input_refused", f"{url} is among the service's own files, which no key may name")
        if self.key.name == OPERATOR:
            return
        granted = tuple(self.key.write if write else self.key.read + self.key.write)
        literal = resolved.partition(":")[0] + url[url.index(":") :] + "/"
        if not (literal.startswith(granted) and resolved.startswith(granted)):
            action = "write to" if write else "read"
            raise JobError(
                "input_refused", f"the key {self.key.name} may not {action} {url}; the operator can grant it"
            )
