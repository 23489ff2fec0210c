"""Blobs in S3 or a server that speaks its protocol, and reading users' buckets."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from math import inf
from typing import Any, BinaryIO, cast

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.handlers import add_expect_header
from pydantic import SecretStr

from framequeue.jobs.errors import JobError, PassingError
from framequeue.jobs.wording import without_secrets_in
from framequeue.settings import Settings
from framequeue.store.blobs import OWN_NAME, Blobs, Changed, StoreAway, Writer, check_size
from framequeue.store.ranges import RangedFile

PASSING_CODES = {"RequestTimeout", "SlowDown", "ExpiredToken", "RequestTimeTooSkewed"}


def _connect(
    endpoint: str | None, region: str | None, access_key: str | None, secret: SecretStr | None, timeout: float | None
) -> Any:
    config = Config(
        signature_version="s3v4",
        s3={"addressing_style": "path" if endpoint else "virtual"},
        connect_timeout=timeout or 5,
        read_timeout=timeout or 30,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=64,
        # Servers other than AWS's reject or mis-store the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
    )
    client = boto3.session.Session().client(
        "s3",
        endpoint_url=endpoint,
        region_name=region,
        aws_access_key_id=access_key,
        aws_secret_access_key=secret and secret.get_secret_value(),
        config=config,
    )
    # botocore spins for ever if a connection breaks inside the answer to `Expect: 100-continue`.
    client.meta.events.unregister("before-call.s3", add_expect_header)
    return client


def store_client(settings: Settings, endpoint: str | None = None) -> Any:
    endpoint = endpoint or settings.s3_endpoint_url
    return _connect(endpoint, settings.s3_region, settings.s3_access_key, settings.s3_secret_key, settings.s3_timeout)


def input_client(settings: Settings) -> Any:
    """Users' buckets are on the store's server, unless they have an endpoint or credentials of their own."""
    if not (settings.input_s3_endpoint_url or settings.input_s3_access_key):
        return store_client(settings)
    return _connect(
        settings.input_s3_endpoint_url,
        settings.input_s3_region,
        settings.input_s3_access_key,
        settings.input_s3_secret_key,
        settings.s3_timeout,
    )


@contextmanager
def s3_faults(what: str, *, ours: bool) -> Iterator[None]:
    """A refusal by our own store is never the job's fault. Only its word that a key does not exist is final."""
    passing, what = StoreAway if ours else PassingError, without_secrets_in(what)
    try:
        yield
    except ClientError as error:
        status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
        code = error.response.get("Error", {}).get("Code", status)
        if code == "NoSuchKey" or (status == 404 and not ours):
            raise JobError("input_not_found", f"{what} does not exist ({code})") from error
        if status == 412 or code == "ConditionalRequestConflict":
            raise Changed.of(what) from error
        if ours or status >= 500 or status == 429 or code in PASSING_CODES:
            raise passing("storage_unavailable", f"S3 answered {code} for {what}") from error
        raise JobError("input_refused", f"S3 answered {code} for {what}") from error
    except (BotoCoreError, OSError) as error:
        cause = without_secrets_in(str(error))  # It may quote the endpoint's address.
        if isinstance(error, ParamValidationError):  # It quotes the bucket's name, with any password before it.
            cause = "S3 takes no such name of a bucket or key"
        if isinstance(error, ParamValidationError | NoCredentialsError) and not ours:
            raise JobError("input_refused", f"cannot read {what}: {cause}") from error
        raise passing("storage_unavailable", f"S3 failed for {what}: {cause}") from error


def etag(reply: dict[str, Any]) -> str:
    return str(reply["ETag"]).strip('"')


def open_object(
    client: Any, bucket: str, key: str, limit: int, *, ours: bool = False, version: str = "", whole_up_to: float = inf
) -> tuple[BinaryIO, dict[str, Any]]:
    """A copy of the object or, if it is large, a file that fetches what is read. Also gives S3's reply."""
    what = f"s3://{bucket}/{key}"

    def fetch(start: int, stop: int) -> bytes:
        with s3_faults(what, ours=ours):
            part = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", IfMatch=reply["ETag"])
            with closing(part["Body"]) as body:
                return bytes(body.read())

    with s3_faults(what, ours=ours), ExitStack() as on_error:
        reply = client.get_object(Bucket=bucket, Key=key)
        with closing(reply["Body"]) as body:
            if version and etag(reply) != version:
                raise JobError("input_changed", f"{what} has changed since it was listed")
            check_size(reply["ContentLength"], limit)
            if reply["ContentLength"] > whole_up_to:
                return cast(BinaryIO, RangedFile(fetch, reply["ContentLength"])), reply
            file = on_error.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(body, file, 2**20)
        file.seek(0)
        on_error.pop_all()
        return file, reply


class S3Writer(Writer):
    def __init__(self, client: Any, place: dict[str, str]) -> None:
        self._client = client
        self._place = place
        self._parts: list[dict[str, Any]] = []

    def write(self, part: bytes | bytearray) -> None:
        with s3_faults("an upload", ours=True):
            if "UploadId" not in self._place:
                self._place["UploadId"] = self._client.create_multipart_upload(**self._place)["UploadId"]
            number = len(self._parts) + 1
            reply = self._client.upload_part(**self._place, PartNumber=number, Body=part)
            self._parts.append({"PartNumber": number, "ETag": reply["ETag"]})

    def commit(self, rest: bytes | bytearray) -> None:
        if self._parts and rest:
            self.write(rest)
        with s3_faults("an upload", ours=True):
            if self._parts:
                self._client.complete_multipart_upload(**self._place, MultipartUpload={"Parts": self._parts})
            else:
                self._client.put_object(**self._place, Body=rest)

    def abort(self) -> None:
        if "UploadId" in self._place:
            with suppress(BotoCoreError, ClientError):
                self._client.abort_multipart_upload(**self._place)


class S3Blobs(Blobs):
    part_bytes = 8 * 2**20

    def __init__(self, bucket: str, prefix: str, settings: Settings) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self.url = f"s3://{bucket}/{self._prefix}"
        self._limit = settings.max_file_bytes
        self._client = store_client(settings)
        # A signature covers the host, so an address for outsiders is signed for the host that they see.
        self._signer = store_client(settings, settings.s3_public_url) if settings.s3_public_url else self._client

    def _place(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def writer(self, key: str) -> Writer:
        return S3Writer(self._client, self._place(key))

    def open(self, key: str) -> BinaryIO:
        return open_object(self._client, self._bucket, self._prefix + key, self._limit, ours=True)[0]

    def size(self, key: str) -> int | None:
        with s3_faults(key, ours=True), suppress(self._client.exceptions.NoSuchKey):
            try:
                reply = self._client.head_object(**self._place(key))
            except ClientError as error:
                if error.response["ResponseMetadata"].get("HTTPStatusCode") != 404:
                    raise
                # A HEAD's answer does not say whether it is the key or the whole bucket that is missing.
                reply = self._client.get_object(**self._place(key))
                reply["Body"].close()
            return int(reply["ContentLength"])
        return None

    def delete(self, key: str) -> None:
        with s3_faults(key, ours=True):
            self._client.delete_object(**self._place(key))

    def _list(self, operation: str, field: str, area: str) -> Iterator[tuple[str, dict[str, Any]]]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{area}/")
        with s3_faults(area, ours=True):
            for page in pages:
                yield from ((entry["Key"].removeprefix(self._prefix), entry) for entry in page.get(field, ()))

    def written_before(self, area: str, moment: float) -> Iterator[tuple[str, float]]:
        for key, entry in self._list("list_objects_v2", "Contents", area):
            if (written := entry["LastModified"].timestamp()) < moment:
                yield key, written

    def drop_partial(self, area: str, before: float) -> None:
        for key, entry in self._list("list_multipart_uploads", "Uploads", area):
            if OWN_NAME.fullmatch(key) and "Initiated" in entry and entry["Initiated"].timestamp() < before:
                S3Writer(self._client, self._place(key) | {"UploadId": entry["UploadId"]}).abort()

    def presign_upload(self, key: str, seconds: int, size: int | None = None) -> str:
        signed = self._place(key) | ({} if size is None else {"ContentLength": size})
        with s3_faults(key, ours=True):
            return str(self._signer.generate_presigned_url("put_object", signed, ExpiresIn=seconds))
