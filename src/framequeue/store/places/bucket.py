"""An S3 prefix as a batch's source or output."""

import mimetypes
import sys
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO

from framequeue.jobs.errors import JobError
from framequeue.store.places.base import ABSENT, Found, Opened, Place
from framequeue.store.s3 import etag, open_object, s3_faults

# Of a larger part, often only two columns are wanted.
WHOLE_UP_TO = 2 * 2**20


class BucketPlace(Place):
    def __init__(self, client: Any, bucket: str, prefix: str) -> None:
        self._client = client
        self._bucket = bucket
        self._prefix = prefix if not prefix or prefix.endswith("/") else f"{prefix}/"
        self.url = f"s3://{bucket}/{self._prefix}"

    def walk(self, below: str = "") -> Iterator[Found]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix + below)
        with s3_faults(self.url + below, ours=False):
            for page in pages:
                for entry in page.get("Contents", ()):
                    name = entry["Key"][len(self._prefix) :]
                    yield Found(self.url + name, name, etag(entry), entry["Size"])

    def open(self, name: str) -> Opened | None:
        try:
            key = self._prefix + name
            file, reply = open_object(self._client, self._bucket, key, sys.maxsize, whole_up_to=WHOLE_UP_TO)
        except JobError as error:
            if error.code == "input_not_found":
                return None
            raise
        # By the server's clock alone, so that ours need not agree with it.
        age = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]) - reply["LastModified"]
        return Opened(file, etag(reply), age.total_seconds())

    def write(self, name: str, content: BinaryIO, replacing: str | None = None) -> str:
        options = {"ContentType": mimetypes.guess_type(name)[0] or "application/octet-stream"}
        if replacing is not None:
            options |= {"IfNoneMatch": "*"} if replacing == ABSENT else {"IfMatch": f'"{replacing}"'}
        with s3_faults(f"writing {self.url}{name}", ours=False):
            return etag(self._client.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=content, **options))

    def delete(self, name: str) -> None:
        with s3_faults(f"deleting {self.url}{name}", ours=False):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)
