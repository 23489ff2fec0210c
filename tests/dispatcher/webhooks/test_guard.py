"""Where a webhook may lead. Names come from a stand-in resolver, and only loopback is ever connected to."""

import asyncio
import socket

import pytest

from framequeue.dispatcher.webhooks.signed_request import Poster
from framequeue.inputs.network_guard import check_address, check_webhook
from framequeue.schema.errors import JobError
from framequeue.schema.request import JobRequest
from framequeue.settings import Settings
from framequeue.state.webhooks import DueDelivery


def post(url, allowed):
    async def once():
        poster = Poster(Settings(allow_networks=allowed))
        try:
            return await poster.post(
                DueDelivery.model_construct(id="msg_1", url=url, failures=0, secrets=["whsec_AAAA"]), b"{}"
            )
        finally:
            await poster.close()

    return asyncio.run(once())


@pytest.mark.parametrize("host", ["hooks.example", "127.0.0.1"])
def test_the_address_that_is_connected_to_is_checked(monkeypatch, receiver, host):
    place = (socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", receiver.port))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [place])
    refused = post(f"http://{host}:{receiver.port}/", "")
    assert (refused.outcome, "ALLOW_NETWORKS" in refused.entry.error, receiver.posts) == ("hopeless", True, [])
    assert post(f"http://user:p%40ss@{host}:{receiver.port}/", "127.0.0.1/32").outcome == "delivered"
    assert receiver.posts[0].headers["Authorization"] == "Basic dXNlcjpwQHNz"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]"])
def test_loopback_in_any_spelling_is_refused_at_submit(host):
    with pytest.raises(JobError, match="private address"):
        check_webhook(JobRequest(task="echo", webhook=f"http://{host}/").webhook, [])


@pytest.mark.parametrize(
    "address", ["64:ff9b::7f00:1", "2002:7f00:1::", "::7f00:1", "fec0::1", "100.64.0.1", "0.0.0.0"]
)
def test_addresses_that_only_look_public(address):
    with pytest.raises(JobError, match="private address"):
        check_address(address, "host", [])  # Only the check runs; nothing is connected to.


@pytest.mark.parametrize("address", ["93.184.215.14", "64:ff9b::5db8:d70e", "2606:2800::1"])
def test_public_addresses_pass(address):
    assert check_address(address, "host", []) is None
