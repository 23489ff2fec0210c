"""Users' folders and S3 prefixes, where batches read and write."""

import re
from pathlib import Path

from framequeue.inputs.sources import Sources, as_owner
from framequeue.schema.addresses import scheme
from framequeue.schema.errors import JobError
from framequeue.storage.driver import Driver
from framequeue.storage.folder import FolderDriver


def open_location(sources: Sources, url: str, *, owner: bool, write: bool = False) -> Driver:
    """A link inside a folder leads only to what `sources` may name."""

    def check(path: Path, writing: bool) -> None:
        sources.grants.check(sources.allowed_path(as_owner(path.as_uri(), owner)).as_uri(), write=writing)

    location: Driver
    if scheme(url) == "file":
        location = FolderDriver(sources.allowed_path(as_owner(url, owner)), check)
    elif re.fullmatch(r"(?is)s3://[\w.-]+(/.*)?", url):
        from framequeue.storage.s3 import S3Driver  # boto3 is slow to import.

        location = S3Driver(sources.buckets, url)
    else:
        raise JobError("invalid_input", f"{url!r} is neither s3://BUCKET/PREFIX nor file:///FOLDER")
    sources.grants.check(location.url, write=write)
    return location
