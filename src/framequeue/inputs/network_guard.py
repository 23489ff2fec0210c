"""The one guard on where a caller's address may lead: not into the operator's own network."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from framequeue.schema.errors import JobError

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# Gateways send these on to the IPv4 address in their last 32 bits.
TRANSLATED = [ipaddress.IPv6Network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96")]
GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")


def check_address(text: str, host: str, allowed: Sequence[Network], code: str = "input_refused") -> None:
    """For the IP address that is about to be connected to. `host` is what the message calls it."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = any(address in prefix for prefix in TRANSLATED)
        address = ipaddress.IPv4Address(address.packed[-4:]) if translated else address.sixtofour or address
    is_public = address.is_global and not address.is_multicast and (address.version == 4 or address in GLOBAL_UNICAST)
    if not (is_public or any(address in network for network in allowed)):
        raise JobError(code, f"{host} is a private address; the operator can allow it with FRAMEQUEUE_ALLOW_NETWORKS")


def check_webhook(url: str, allowed: Sequence[Network]) -> None:
    """Refuses at submit what needs no look-up to see. A name is checked at each connection."""
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        check_address("127.0.0.1" if host == "localhost" else host, host, allowed, "webhook_refused")
