"""One try of a delivery: its body, its signature, and what the receiver's answer means."""

import asyncio
import random
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import aiohttp
import orjson
from aiohappyeyeballs import AddrInfoType
from standardwebhooks import Webhook
from yarl import URL

from framequeue.inputs.network_guard import check_address
from framequeue.schema.errors import JobError
from framequeue.schema.webhooks import Try
from framequeue.settings import DAY, Settings
from framequeue.state.batches import read_snapshot
from framequeue.state.encoding import as_datetime, check_format
from framequeue.state.jobs import JobRecord
from framequeue.state.webhooks import DueDelivery, Tried, TryOutcome
from framequeue.tasks import job_json

REPLY_BYTES = 512
LONGEST_DELAY_SECONDS = 3600


def event_body(due: DueDelivery, job: JobRecord | None, stored_outcome: bytes | None) -> bytes:
    """A result that is in the store and is not given is left out."""
    check_format(due.id, due.v)
    if due.batch:
        data = read_snapshot(due.subject, due.batch).model_dump_json().encode()
    elif job is None:
        raise JobError("not_found", "its job is no longer kept")
    else:
        data = job_json.whole(job, [], stored_outcome or job.outcome)
        if job.pointer and not stored_outcome:
            data = data[:-1] + b',"result_url":%s}' % orjson.dumps(f"{job.service_url}/v1/jobs/{job.id}")
    return job_json.encode({"type": due.type, "timestamp": as_datetime(due.created), "data": orjson.Fragment(data)})


def retry_after(header: str) -> float:
    """Seconds or a date. Anything else asks for nothing."""
    try:
        seconds = int(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return max(0, min(seconds, DAY))


class Poster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Shorter than servers keep an idle connection, so that a try seldom meets one that is closing.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2, socket_factory=self._guarded_socket)
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=settings.webhook_timeout),
            headers={"User-Agent": "framequeue", "Content-Type": "application/json", "Accept-Encoding": "identity"},
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    def _guarded_socket(self, place: AddrInfoType) -> socket.socket:
        family, kind, protocol, _, (address, *_) = place
        try:
            check_address(str(address), "its host", self._settings.allow_networks)
        except JobError as refusal:
            raise _Refused(refusal.message) from None  # As an OSError, it lets the host's other addresses be tried.
        return socket.socket(family, kind, protocol)

    async def post(self, due: DueDelivery, body: bytes) -> Tried:
        began, entry = time.monotonic(), Try(at=datetime.now(UTC), seconds=0)
        headers = {
            "webhook-id": due.id,
            "webhook-timestamp": str(int(entry.at.timestamp())),
            "webhook-signature": " ".join(
                Webhook(secret).sign(due.id, entry.at, body.decode()) for secret in due.secrets
            ),
        }
        outcome: TryOutcome = "unanswered"
        asked = 0.0
        try:
            url = URL(due.url, encoded=True)  # A signed address must stay letter for letter.
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                entry.status, asked = response.status, retry_after(response.headers.get("Retry-After", ""))
                outcome = (
                    "delivered" if response.status // 100 == 2 else "hopeless" if response.status == 410 else "rejected"
                )
                entry.reply = (await _start_of(response)).decode(errors="replace")
        except TimeoutError:
            entry.error = f"no answer within {self._settings.webhook_timeout:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            refusal = getattr(error, "os_error", None)
            outcome = "hopeless" if isinstance(refusal, _Refused) else outcome
            entry.error = str(refusal if isinstance(refusal, _Refused) else error)[:REPLY_BYTES] or type(error).__name__
        entry.seconds = time.monotonic() - began
        rest = min(asked, LONGEST_DELAY_SECONDS) if entry.status in (429, 503) else 0
        return Tried(due, outcome, entry, self.delay(due), asked, rest)

    def delay(self, due: DueDelivery) -> float:
        doubled: float = 2 * self._settings.retry_seconds * 2 ** min(due.failures, 32)
        return min(doubled, LONGEST_DELAY_SECONDS) * random.uniform(0.75, 1.25)


class _Refused(OSError):
    pass


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    """The status has decided already, so a body that stalls or breaks off changes nothing."""
    start = b""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(1):
            while len(start) < REPLY_BYTES and (more := await response.content.read(REPLY_BYTES - len(start))):
                start += more
    return start
