"""Users' folders and S3 prefixes: where batches read and write."""

import re
from pathlib import Path

from framequeue.jobs.errors import JobError
from framequeue.store.places.base import ABSENT, Found, Place
from framequeue.store.places.folder import FolderPlace
from framequeue.store.sources import Sources, as_owner, bucket_and_key, scheme

__all__ = ["ABSENT", "Found", "Place", "open_place"]


def open_place(sources: Sources, url: str, *, owner: bool, write: bool = False) -> Place:
    """A link inside a folder leads only to what `sources` may name."""

    def check(path: Path, writing: bool) -> None:
        sources.grants.check(sources.allowed_path(as_owner(path.as_uri(), owner)).as_uri(), write=writing)

    place: Place
    if scheme(url) == "file":
        place = FolderPlace(sources.allowed_path(as_owner(url, owner)), check)
    elif re.fullmatch(r"(?is)s3://[\w.-]+(/.*)?", url):
        from framequeue.store.places.bucket import BucketPlace  # boto3 is slow to import.

        place = BucketPlace(sources.buckets, *bucket_and_key(url))
    else:
        raise JobError("invalid_input", f"{url!r} is neither s3://BUCKET/PREFIX nor file:///FOLDER")
    sources.grants.check(place.url, write=write)
    return place
