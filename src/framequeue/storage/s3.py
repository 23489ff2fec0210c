"""Files in S3, or on a server that speaks its protocol."""

import base64
import hashlib
import mimetypes
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from io import BytesIO
from math import inf
from typing import Any, BinaryIO, cast

from botocore.exceptions import BotoCoreError, ClientError

from framequeue.schema.addresses import bucket_and_key
from framequeue.schema.errors import JobError
from framequeue.schema.job import new_id
from framequeue.settings import Settings
from framequeue.storage.driver import ABSENT, Driver, Found, Opened, Presigned, Writer, check_size
from framequeue.storage.ranges import RangedFile
from framequeue.storage.s3_connection import Connection, Server
from framequeue.storage.s3_faults import s3_faults, status_of

# Of a larger file of an output, often only two columns are wanted.
WHOLE_UP_TO = 2 * 2**20
PART_BYTES = 8 * 2**20
SHORTEST_PRESIGNED_SECONDS = 600
CHECKSUM_REQUIRED = ("InvalidRequest", "MissingContentMD5")  # AWS's code, and MinIO's.


def etag(reply: dict[str, Any]) -> str:
    return str(reply["ETag"]).strip('"')


def describe_object(client: Any, bucket: str, key: str) -> dict[str, Any]:
    """The refusal of a HEAD has no body. A GET's says whether the key or the bucket is missing, or which right."""
    try:
        return dict(client.head_object(Bucket=bucket, Key=key))
    except ClientError as error:
        if status_of(error.response) not in (400, 403, 404):
            raise
    reply = client.get_object(Bucket=bucket, Key=key)
    reply["Body"].close()
    return dict(reply)


def open_object(
    connection: Connection,
    bucket: str,
    key: str,
    limit: int,
    *,
    ours: bool = False,
    version: str = "",
    whole_up_to: float = inf,
) -> tuple[BinaryIO, dict[str, Any]]:
    """A copy of the object or, if it is large, a file that fetches what is read. Also returns S3's reply."""
    what = f"s3://{bucket}/{key}"

    def fetch(start: int, stop: int) -> bytes:
        with s3_faults(what, ours=ours):
            part = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", IfMatch=reply["ETag"])
            with closing(part["Body"]) as body:
                return bytes(body.read())

    with s3_faults(what, ours=ours), ExitStack() as on_error:
        reply = (client := connection.client).get_object(Bucket=bucket, Key=key)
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
    part_bytes = PART_BYTES

    def __init__(
        self,
        connection: Connection,
        url: str,
        *,
        ours: bool = False,
        public_url: str | None = None,
        limit: int = sys.maxsize,
    ) -> None:
        self.connection = connection
        self._public_url = public_url
        self._ours = ours
        self._limit = limit  # Of a file that is opened: a presigned upload may have any size.
        self._bucket, prefix = bucket_and_key(url)
        self._prefix = prefix if not prefix or prefix.endswith("/") else f"{prefix}/"
        self.url = f"s3://{self._bucket}/{self._prefix}"

    @classmethod
    def of_store(cls, url: str, settings: Settings) -> "S3Driver":
        bucket, prefix = bucket_and_key(url)
        url, connection = f"s3://{bucket}/{prefix.strip('/')}", Connection(Server.of_store(settings))
        with suppress(BotoCoreError):  # A wrong endpoint shows now. Credentials may yet come.
            _ = connection.client
        return cls(connection, url, ours=True, public_url=settings.s3_public_url, limit=settings.max_file_bytes)

    def _faults(self, name: str, doing: str = "") -> AbstractContextManager[None]:
        return s3_faults(name if self._ours else f"{doing}{self.url}{name}", ours=self._ours)

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _list(self, operation: str, field: str, below: str) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._faults(below):
            for page in self.connection.client.get_paginator(operation).paginate(
                Bucket=self._bucket, Prefix=self._prefix + below
            ):
                yield from ((entry["Key"][len(self._prefix) :], entry) for entry in page.get(field, ()))

    def walk(self, below: str = "") -> Iterator[Found]:
        for name, entry in self._list("list_objects_v2", "Contents", below):
            yield Found(self.url + name, name, etag(entry), entry["Size"], modified=entry["LastModified"].timestamp())

    def open(self, name: str) -> Opened | None:
        try:
            options: dict[str, Any] = {"ours": True} if self._ours else {"whole_up_to": WHOLE_UP_TO}
            file, reply = open_object(self.connection, self._bucket, self._prefix + name, self._limit, **options)
        except JobError as error:
            if error.code == "input_not_found":
                return None
            raise
        # By the server's clock alone, so that ours need not agree with it.
        age = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]) - reply["LastModified"]
        return Opened(file, etag(reply), age.total_seconds())

    def size(self, name: str) -> int | None:
        try:
            with self._faults(name):
                return int(describe_object(self.connection.client, self._bucket, self._prefix + name)["ContentLength"])
        except JobError as error:
            if error.code == "input_not_found":
                return None
            raise

    def writer(self, name: str, replacing: str | None = None) -> Writer:
        options = {} if self._ours else {"ContentType": mimetypes.guess_type(name)[0] or "application/octet-stream"}
        if replacing is not None:
            options |= {"IfNoneMatch": "*"} if replacing == ABSENT else {"IfMatch": f'"{replacing}"'}
        faults = partial(self._faults, "an upload" if self._ours else name, "writing ")
        return S3Writer(self, self._object(name), options, faults)

    def delete(self, name: str) -> None:
        with self._faults(name, "deleting "):
            self.connection.client.delete_object(**self._object(name))

    def drop_partial(self, below: str, seconds: float) -> None:
        # Only the store's files are written in parts, and each of them is named for an id.
        for name, entry in self._list("list_multipart_uploads", "Uploads", below) if self._ours else ():
            is_old = "Initiated" in entry and entry["Initiated"].timestamp() < time.time() - seconds
            if is_old and re.fullmatch(r"\w+/[0-9a-f]{32}(\.[\w.-]+)?", name):
                _abort(self.connection.client, self._object(name) | {"UploadId": entry["UploadId"]})

    def presign_upload(self, name: str, seconds: int, size: int | None = None) -> Presigned | None:
        signed = self._object(name) | ({} if size is None else {"ContentLength": size})
        with self._faults("an upload"):
            if not self.signer or (seconds := self.signer.signature_seconds(seconds)) < SHORTEST_PRESIGNED_SECONDS:
                return None
            return Presigned(self.signer.client.generate_presigned_url("put_object", signed, seconds), seconds)

    @cached_property
    def signer(self) -> Connection | None:
        """A caller's PUT cannot follow the server to another region, and has no checksum. So one like it is tried.

        None if the bucket demands a checksum.
        """
        trial, server = self._object(f"uploads/{new_id()}"), self.connection.server
        try:
            region = self.connection.client.put_object(**trial, Body=b".")["ResponseMetadata"]["SigningRegion"]
        except ClientError as error:
            if error.response.get("Error", {}).get("Code") in CHECKSUM_REQUIRED:
                return None
            raise
        self.connection.client.delete_object(**trial)
        # A signature covers the host, so an address for outsiders is signed for the host that they see.
        return Connection(server._replace(endpoint=self._public_url or server.endpoint, region=region))


def _abort(client: Any, upload: dict[str, str]) -> None:
    with suppress(BotoCoreError, ClientError):
        client.abort_multipart_upload(**upload)


def _with_checksum(content: BinaryIO) -> dict[str, Any]:
    """A bucket with Object Lock takes nothing without one. Every server knows this kind."""
    start, digest = content.tell(), hashlib.md5(usedforsecurity=False)
    while block := content.read(2**20):
        digest.update(block)
    content.seek(start)
    return {"Body": content, "ContentMD5": base64.b64encode(digest.digest()).decode()}


@dataclass(eq=False)
class S3Writer(Writer):
    """One PUT with the `options` or, once a part has been written, a multipart upload without them."""

    _driver: S3Driver
    _target: dict[str, str]
    _options: dict[str, str]
    _faults: Callable[[], AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self._connection = self._driver.connection
        self._parts: list[dict[str, Any]] = []
        self._left_over = bytearray()

    def write(self, part: bytes | bytearray) -> None:
        """R2 refuses an upload unless all parts but the last have the same size."""
        self._left_over += part
        while len(self._left_over) >= PART_BYTES:
            self._send_part()

    def _send_part(self) -> None:
        part, self._left_over = BytesIO(memoryview(self._left_over)[:PART_BYTES]), self._left_over[PART_BYTES:]
        with self._faults():
            client, number = self._connection.client, len(self._parts) + 1
            if "UploadId" not in self._target:
                self._target["UploadId"] = client.create_multipart_upload(**self._target)["UploadId"]
            reply = client.upload_part(**self._target, PartNumber=number, **_with_checksum(part))
            self._parts.append({"PartNumber": number, "ETag": reply["ETag"]})

    def commit(self, rest: BinaryIO) -> str:
        if self._parts:
            self.write(rest.read())
        if self._left_over:
            self._send_part()
        with self._faults():
            client = self._connection.client
            if self._parts:
                reply = client.complete_multipart_upload(**self._target, MultipartUpload={"Parts": self._parts})
            else:
                reply = client.put_object(**self._target, **_with_checksum(rest), **self._options)
        self._driver.keeps_versions = reply.get("VersionId", "null") != "null"
        return etag(reply)

    def abort(self) -> None:
        if "UploadId" in self._target:
            _abort(self._connection.client, self._target)
