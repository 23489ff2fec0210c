"""Which S3 server to ask, and as whom."""

import math
import os
import threading
import time
from typing import Any, NamedTuple

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.handlers import add_expect_header
from pydantic import SecretStr

from framequeue.settings import Settings

LOOKUP_SECONDS = 10  # Between looks for credentials, while there are none.
SAME_KEY_SECONDS, SAME_KEY_TRIES = 1.1, 4


class Server(NamedTuple):
    """What is None comes from boto3's usual sources."""

    endpoint: str | None
    region: str | None
    access_key: str | None
    secret_key: SecretStr | None
    timeout: float | None

    @classmethod
    def of_store(cls, settings: Settings) -> "Server":
        keys = (settings.s3_access_key, settings.s3_secret_key)
        return cls(settings.s3_endpoint_url, settings.s3_region, *keys, settings.s3_timeout)

    @classmethod
    def of_inputs(cls, settings: Settings) -> "Server":
        """Users' buckets are on the store's server, unless they have settings of their own."""
        store, region = cls.of_store(settings), settings.input_s3_region
        if not (settings.input_s3_endpoint_url or settings.input_s3_access_key or (region and store.endpoint)):
            return store._replace(region=region or store.region)
        keys = (settings.input_s3_access_key, settings.input_s3_secret_key)
        return cls(settings.input_s3_endpoint_url, region, *keys, settings.s3_timeout)


class Connection:
    """With no credentials it asks as nobody, which a public bucket allows, and keeps looking for some.

    A client of boto3's own keeps what it found when it was made, even if that was nothing.
    """

    def __init__(self, server: Server) -> None:
        self.server = server
        self._credentials: Any = None
        self._client: Any = None
        self._looked_at = -math.inf
        self._looking = threading.Lock()

    @property
    def client(self) -> Any:
        """May raise as a request does."""
        if self._credentials is None and self._looking.acquire(blocking=self._client is None):
            try:
                if self._credentials is None and time.monotonic() - self._looked_at > LOOKUP_SECONDS:
                    self._look_for_credentials()
            finally:
                self._looking.release()
        return self._client

    @property
    def is_anonymous(self) -> bool:
        return self.client.meta.config.signature_version is UNSIGNED

    def signature_seconds(self, wanted: int) -> int:
        """How much of that time a signature made now will last, in whole minutes: it ends with its credentials."""
        if self.is_anonymous:
            return 0
        if not isinstance(self._credentials, RefreshableCredentials):
            return wanted
        self._credentials.get_frozen_credentials()  # Renews them, if that is due.
        return next((left for left in range(wanted, 0, -60) if not self._credentials.refresh_needed(left)), 0)

    def _look_for_credentials(self) -> None:
        server = self.server
        # boto3 reads only AWS_DEFAULT_REGION, while ECS and AWS's other tools use AWS_REGION.
        region = server.region or os.environ.get("AWS_REGION") or None
        secret_key = server.secret_key and server.secret_key.get_secret_value()
        session = boto3.session.Session(server.access_key, secret_key, region_name=region)
        credentials = session.get_credentials()
        if credentials or not self._client:
            self._client = _new_client(session, server, signed=bool(credentials))
        self._credentials, self._looked_at = credentials, time.monotonic()


def _new_client(session: Any, server: Server, *, signed: bool) -> Any:
    config = Config(
        signature_version="s3v4" if signed else UNSIGNED,
        s3={"addressing_style": "path" if server.endpoint else "virtual"},
        connect_timeout=server.timeout or 5,
        read_timeout=server.timeout or 30,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=64,
        # Servers other than AWS's reject or mis-store the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
    )

    def note_signature(parsed: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
        """botocore follows a server's word that a bucket is in another region, and does not tell."""
        region = context.get("signing", {}).get("region")
        parsed.setdefault("ResponseMetadata", {}).update(Anonymous=not signed, SigningRegion=region)

    client = session.client("s3", endpoint_url=server.endpoint, config=config)
    # botocore spins for ever if a connection breaks inside the answer to `Expect: 100-continue`.
    client.meta.events.unregister("before-call.s3", add_expect_header)
    client.meta.events.register("after-call.s3", note_signature)
    for operation in ("PutObject", "DeleteObject"):
        client.meta.events.register(f"needs-retry.s3.{operation}", _seconds_until_next_write)
    return client


def _seconds_until_next_write(response: Any, attempts: int, **_: Any) -> float | None:
    """R2 takes one write a second to a key, and answers 429 to more."""
    return SAME_KEY_SECONDS if response and response[0].status_code == 429 and attempts < SAME_KEY_TRIES else None
