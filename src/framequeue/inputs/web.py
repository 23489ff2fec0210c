"""Downloads from addresses that callers supply, without letting them reach the operator's own network."""

import math
import re
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import BinaryIO, TypeVar

import httpx

from framequeue.inputs.network_guard import Network, check_address
from framequeue.schema.errors import JobError, TransientError
from framequeue.storage.driver import check_size

MAX_REDIRECTS = 5
TIMEOUT = httpx.Timeout(30, connect=5)
# A server that drips bytes must not hold a worker's slot for ever.
GRACE_SECONDS, SLOWEST_BYTES_A_SECOND = 60, 20_000

T = TypeVar("T")


def parse_address(address: str) -> httpx.URL:
    try:
        url = httpx.URL(address)
        if not url.host:
            raise JobError("invalid_input", "the address has no host")
    except (httpx.InvalidURL, ValueError) as error:
        raise JobError("invalid_input", f"the address is not valid: {_unquoted(error)}") from None
    return url


def permitted_addresses(host: str, allowed: Sequence[Network]) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        kind = TransientError if error.args[0] == socket.EAI_AGAIN else JobError
        raise kind("input_unreachable", f"cannot find the host {host}: {error}") from error
    addresses = [str(place[0]) for *_, place in found]
    for address in addresses:
        check_address(address, host, allowed)
    return addresses


def _unquoted(error: Exception) -> str:
    """Its message up to what it quotes, which may be part of an address's password or signature."""
    return re.split(r"""[:,]? \(?(?:bytearray\()?b?['"]""", str(error))[0] or type(error).__name__


def _check_status(response: httpx.Response, host: str) -> None:
    status = response.status_code
    if status != 200:
        message = f"{host} answered {status} {httpx.codes.get_reason_phrase(status)}"
        if status >= 500 or status in (408, 429):
            raise TransientError("input_unreachable", message)
        raise JobError("input_not_found" if status in (404, 410) else "input_refused", message)


class Web:
    def __init__(self, allowed: Sequence[Network], limit: int) -> None:
        self._allowed = allowed
        self._limit = limit
        # The bare transport keeps no cookies between callers. Connections are not kept either: they are
        # pooled by address, and one made for one host's certificate must not serve another host.
        self._transport = httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    def download(self, address: str, deadline: float = math.inf) -> BinaryIO:
        return self._follow(address, partial(self._save, deadline))

    def headers(self, address: str) -> httpx.Headers:
        """Of a GET whose body is left unread: a signed address is good for that one method."""
        return self._follow(address, lambda response, host: response.headers)

    def _follow(self, address: str, use: Callable[[httpx.Response, str], T]) -> T:
        """Messages name the host only, since the rest of an address may be a signature."""
        url = parse_address(address)
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with closing(self._get(url)) as response:
                    if not response.has_redirect_location:
                        _check_status(response, url.host)
                        return use(response, url.host)
                    url = url.join(response.headers["location"])
        except (httpx.InvalidURL, httpx.DecodingError) as error:
            raise JobError(
                "input_refused", f"{url.host} sent an answer that is not usable: {_unquoted(error)}"
            ) from error
        except (httpx.TransportError, OSError) as error:
            raise TransientError("input_unreachable", f"cannot download from {url.host}: {_unquoted(error)}") from error
        raise JobError("input_refused", f"{url.host} redirects more than {MAX_REDIRECTS} times")

    def _get(self, url: httpx.URL) -> httpx.Response:
        """Connects to the very address that was checked, so that a second look-up cannot change it."""
        if url.scheme not in ("http", "https"):
            raise JobError("input_refused", f"the address redirects to a {url.scheme}: address")
        host = url.raw_host.decode()
        *others, last = permitted_addresses(host, self._allowed)

        def connect(address: str) -> httpx.Response:
            request = httpx.Request(
                "GET",
                url.copy_with(host=address),
                headers={"Host": url.netloc.decode(), "User-Agent": "framequeue", "Accept": "*/*"},
                extensions={"sni_hostname": host, "timeout": TIMEOUT.as_dict()},
            )
            if url.userinfo:
                request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
            return self._transport.handle_request(request)

        for address in others:
            try:
                return connect(address)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return connect(last)

    def _save(self, deadline: float, response: httpx.Response, host: str) -> BinaryIO:
        began = time.monotonic()
        with ExitStack() as on_error:
            file = on_error.enter_context(tempfile.TemporaryFile())
            for chunk in response.iter_bytes():
                file.write(chunk)
                check_size(file.tell(), self._limit)
                if time.monotonic() > min(deadline, began + GRACE_SECONDS + file.tell() / SLOWEST_BYTES_A_SECOND):
                    raise TransientError("input_unreachable", f"{host} sends too slowly")
            file.seek(0)
            on_error.pop_all()
            return file
