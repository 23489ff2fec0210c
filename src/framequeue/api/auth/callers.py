"""Which key a request acts as."""

import asyncio
import base64
import ipaddress
import secrets
from contextlib import suppress
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.types import Scope

from framequeue.api.problems import S3_EVENTS
from framequeue.schema.batch import OWNER_HEADER
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.keys import OPERATOR, SECRET_PREFIX, Key
from framequeue.settings import Settings
from framequeue.state import keys
from framequeue.state.connection import State
from framequeue.state.errors import RedisError
from framequeue.state.keys import StoredKey, digest

REFRESH_SECONDS = 1
THE_OPERATOR = Key(name=OPERATOR)

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def _ip_address(host: str) -> IpAddress | None:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@lru_cache(64)
def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host.lower().removesuffix(".") == "localhost"


class Callers:
    """Keeps a copy of the keys, so that a request costs no call to Redis."""

    def __init__(self, settings: Settings, state: State, owner_token: str) -> None:
        self._state = state
        self._owner_token = owner_token.encode()
        # A client's key reaches this setting when its command starts the service, and must not gain by that.
        secret = settings.key.get_secret_value() if settings.key else SECRET_PREFIX
        self._operator_digest = None if secret.startswith(SECRET_PREFIX) else digest(secret.encode())
        self._networks = sorted(settings.keyless.items(), key=lambda pair: -pair[0].prefixlen)
        self._by_name: dict[str, StoredKey] | None = None
        self._by_digest: dict[str, StoredKey] = {}
        self._keys_required = settings.key is not None

    @property
    def keyless(self) -> bool:
        """Whether this machine's programs may call with no key. Revoking the last key does not bring that back."""
        return not (self._keys_required or self._by_name)

    def require_keys(self, host: str) -> None:
        with suppress(RedisError):
            self.load()
        if self.keyless:
            advice = "make one with `framequeue keys create NAME`, or set FRAMEQUEUE_KEY to a long random secret"
            unread = "" if self._by_name is not None else " (Redis, which has the keys, does not answer)"
            raise SetupError(f"listening on {host} needs a key{unread}: {advice}")
        self._keys_required = True

    def load(self) -> None:
        """For the start, when there is no event loop yet."""
        self._keep(self._state.run(keys.by_name()))

    async def refresh(self) -> None:
        self._keep(await self._state.run_async(keys.by_name()))

    async def refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            with suppress(RedisError, JobError):
                await self.refresh()

    def _keep(self, by_name: dict[str, StoredKey]) -> None:
        self._by_name, self._by_digest = by_name, {key.digest: key for key in by_name.values()}

    def is_owner(self, headers: Headers) -> bool:
        given = headers.get(OWNER_HEADER, "").encode("latin-1")
        return bool(self._owner_token) and secrets.compare_digest(given, self._owner_token)

    async def identify(self, scope: Scope) -> Key:
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic" and scope["path"] == S3_EVENTS:
            scheme, given = "bearer", _password(given)
        # Digests are compared, so the time that takes says nothing about a secret.
        presented = digest(given.strip().encode("latin-1")) if scheme.lower() == "bearer" else ""
        if presented == self._operator_digest:
            return THE_OPERATOR
        if self._by_name is None or (given.strip().startswith(SECRET_PREFIX) and presented not in self._by_digest):
            await self.refresh()
        if key := self._by_digest.get(presented):
            return _unless_revoked(key)
        if self.keyless:  # Some clients insist on sending a key.
            _refuse_web_pages(headers, any_host=False)
            return THE_OPERATOR
        if not presented and self.is_owner(headers):
            return THE_OPERATOR
        if not presented and (name := self._name_of_network(scope)):
            _refuse_web_pages(headers, any_host=True)
            if found := THE_OPERATOR if name == OPERATOR else (self._by_name or {}).get(name):
                return _unless_revoked(found)
            raise JobError("unauthorized", f"FRAMEQUEUE_KEYLESS names the key {name}, which does not exist")
        fault = "this service does not know that key" if presented else "this service needs a key"
        raise JobError("unauthorized", f"{fault}; send one as `Authorization: Bearer KEY`")

    def _name_of_network(self, scope: Scope) -> str | None:
        client = _ip_address(scope["client"][0]) if scope.get("client") else None
        return next((name for network, name in self._networks if client and client in network), None)


def _password(basic: str) -> str:
    try:
        return base64.b64decode(basic).decode("latin-1").partition(":")[2]
    except ValueError:
        return ""


def _unless_revoked(key: Key) -> Key:
    if key.revoked_at:
        raise JobError("unauthorized", "this key has been revoked")
    return key


def _refuse_web_pages(headers: Headers, *, any_host: bool) -> None:
    """A page can reach a private address too: by its own name rebound to it (Host), or by posting across (Origin)."""
    host, origin = headers.get("host", ""), headers.get("origin")
    name = host if host.endswith("]") else host.rsplit(":", 1)[0]
    is_browser = origin is not None or headers.get("user-agent", "").startswith("Mozilla/")
    if not (is_loopback(name) or (any_host and (_ip_address(name) or not is_browser))):
        raise JobError("forbidden", f"a request for the Host {host!r} needs a key, such as FRAMEQUEUE_KEY")
    if origin not in (None, f"http://{host}", f"https://{host}"):
        raise JobError("forbidden", f"pages from the Origin {origin!r} may not use this service without a key")
