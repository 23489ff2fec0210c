"""Files in S3, or on a server that speaks its protocol."""

import mimetypes
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from math import inf
from typing import Any, BinaryIO, cast

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.handlers import add_expect_header
from pydantic import SecretStr

from framequeue.schema.addresses import bucket_and_key, without_secrets_in
from framequeue.schema.errors import JobError, TransientError
from framequeue.settings import Settings
from framequeue.storage.driver import ABSENT, Driver, FileChanged, Found, Opened, StoreUnavailable, Writer, check_size
from framequeue.storage.ranges import RangedFile

TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "ExpiredToken", "RequestTimeTooSkewed"}
# Of a larger file of an output, often only two columns are wanted.
WHOLE_UP_TO = 2 * 2**20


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
    transient, what = StoreUnavailable if ours else TransientError, without_secrets_in(what)
    try:
        yield
    except ClientError as error:
        status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
        code = error.response.get("Error", {}).get("Code", status)
        if code == "NoSuchKey" or (status == 404 and not ours):
            raise JobError("input_not_found", f"{what} does not exist ({code})") from error
        if status == 412 or code == "ConditionalRequestConflict":
            raise FileChanged.of(what) from error
        if ours or status >= 500 or status == 429 or code in TRANSIENT_CODES:
            raise transient("storage_unavailable", f"S3 answered {code} for {what}") from error
        raise JobError("input_refused", f"S3 answered {code} for {what}") from error
    except (BotoCoreError, OSError) as error:
        cause = without_secrets_in(str(error))  # It may quote the endpoint's address.
        if isinstance(error, ParamValidationError):  # It quotes the bucket's name, with any password before it.
            cause = "S3 takes no such name of a bucket or key"
        if isinstance(error, ParamValidationError | NoCredentialsError) and not ours:
            raise JobError("input_refused", f"cannot read {what}: {cause}") from error
        raise transient("storage_unavailable", f"S3 failed for {what}: {cause}") from error


def etag(reply: dict[str, Any]) -> str:
    return str(reply["ETag"]).strip('"')


def open_object(
    client: Any, bucket: str, key: str, limit: int, *, ours: bool = False, version: str = "", whole_up_to: float = inf
) -> tuple[BinaryIO, dict[str, Any]]:
    """A copy of the object or, if it is large, a file that fetches what is read. Also returns S3's reply."""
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


class S3Driver(Driver):
    part_bytes = 8 * 2**20

    def __init__(
        self, client: Any, url: str, *, ours: bool = False, signer: Any = None, limit: int = sys.maxsize
    ) -> None:
        self._client = client
        self._signer = signer or client
        self._ours = ours
        self._limit = limit  # Of a file that is opened: a presigned upload may have any size.
        self._bucket, prefix = bucket_and_key(url)
        self._prefix = prefix if not prefix or prefix.endswith("/") else f"{prefix}/"
        self.url = f"s3://{self._bucket}/{self._prefix}"

    @classmethod
    def of_store(cls, url: str, settings: Settings) -> "S3Driver":
        bucket, prefix = bucket_and_key(url)
        # A signature covers the host, so an address for outsiders is signed for the host that they see.
        signer = settings.s3_public_url and store_client(settings, settings.s3_public_url)
        url = f"s3://{bucket}/{prefix.strip('/')}"
        return cls(store_client(settings), url, ours=True, signer=signer, limit=settings.max_file_bytes)

    def _faults(self, name: str, doing: str = "") -> AbstractContextManager[None]:
        return s3_faults(name if self._ours else f"{doing}{self.url}{name}", ours=self._ours)

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _list(self, operation: str, field: str, below: str) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._faults(below):
            for page in self._client.get_paginator(operation).paginate(
                Bucket=self._bucket, Prefix=self._prefix + below
            ):
                yield from ((entry["Key"][len(self._prefix) :], entry) for entry in page.get(field, ()))

    def walk(self, below: str = "") -> Iterator[Found]:
        for name, entry in self._list("list_objects_v2", "Contents", below):
            yield Found(self.url + name, name, etag(entry), entry["Size"], modified=entry["LastModified"].timestamp())

    def open(self, name: str) -> Opened | None:
        try:
            options: dict[str, Any] = {"ours": True} if self._ours else {"whole_up_to": WHOLE_UP_TO}
            file, reply = open_object(self._client, self._bucket, self._prefix + name, self._limit, **options)
        except JobError as error:
            if error.code == "input_not_found":
                return None
            raise
        # By the server's clock alone, so that ours need not agree with it.
        age = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]) - reply["LastModified"]
        return Opened(file, etag(reply), age.total_seconds())

    def size(self, name: str) -> int | None:
        with self._faults(name), suppress(self._client.exceptions.NoSuchKey):
            try:
                reply = self._client.head_object(**self._object(name))
            except ClientError as error:
                if error.response["ResponseMetadata"].get("HTTPStatusCode") != 404:
                    raise
                # A HEAD's answer does not say whether it is the key or the whole bucket that is missing.
                reply = self._client.get_object(**self._object(name))
                reply["Body"].close()
            return int(reply["ContentLength"])
        return None

    def writer(self, name: str, replacing: str | None = None) -> Writer:
        options = {} if self._ours else {"ContentType": mimetypes.guess_type(name)[0] or "application/octet-stream"}
        if replacing is not None:
            options |= {"IfNoneMatch": "*"} if replacing == ABSENT else {"IfMatch": f'"{replacing}"'}
        faults = partial(self._faults, "an upload" if self._ours else name, "writing ")
        return S3Writer(self._client, self._object(name), options, faults)

    def delete(self, name: str) -> None:
        with self._faults(name, "deleting "):
            self._client.delete_object(**self._object(name))

    def drop_partial(self, below: str, seconds: float) -> None:
        # Only the store's files are written in parts, and each of them is named for an id.
        for name, entry in self._list("list_multipart_uploads", "Uploads", below) if self._ours else ():
            is_old = "Initiated" in entry and entry["Initiated"].timestamp() < time.time() - seconds
            if is_old and re.fullmatch(r"\w+/[0-9a-f]{32}(\.[\w.-]+)?", name):
                _abort(self._client, self._object(name) | {"UploadId": entry["UploadId"]})

    def presign_upload(self, name: str, seconds: int, size: int | None = None) -> str:
        signed = self._object(name) | ({} if size is None else {"ContentLength": size})
        with self._faults(name):
            return str(self._signer.generate_presigned_url("put_object", signed, ExpiresIn=seconds))


def _abort(client: Any, upload: dict[str, str]) -> None:
    with suppress(BotoCoreError, ClientError):
        client.abort_multipart_upload(**upload)


@dataclass(eq=False)
class S3Writer(Writer):
    """One PUT with the `options` or, once a part has been written, a multipart upload without them."""

    _client: Any
    _target: dict[str, str]
    _options: dict[str, str]
    _faults: Callable[[], AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self._parts: list[dict[str, Any]] = []

    def write(self, part: bytes | bytearray) -> None:
        with self._faults():
            if "UploadId" not in self._target:
                self._target["UploadId"] = self._client.create_multipart_upload(**self._target)["UploadId"]
            number = len(self._parts) + 1
            reply = self._client.upload_part(**self._target, PartNumber=number, Body=part)
            self._parts.append({"PartNumber": number, "ETag": reply["ETag"]})

    def commit(self, rest: BinaryIO) -> str:
        if self._parts and (last := rest.read()):
            self.write(last)
        with self._faults():
            if self._parts:
                return etag(
                    self._client.complete_multipart_upload(**self._target, MultipartUpload={"Parts": self._parts})
                )
            return etag(self._client.put_object(**self._target, Body=rest, **self._options))

    def abort(self) -> None:
        if "UploadId" in self._target:
            _abort(self._client, self._target)
