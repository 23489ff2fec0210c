"""A result in the store, and its pictures beside it.

    results/JOB.TOKEN.json     the outcome, which the job's record points to
    results/JOB.TOKEN.N.png    its pictures, from 0

The token keeps an attempt that has lost its claim off the winner's files. Pictures are found only through the record's
pointer, so the commit publishes them all at once.
"""

import base64
import itertools
import re

from framequeue.schema.errors import JobError
from framequeue.storage.blobs import Blobs

PICTURE_ADDRESS = re.compile(r"/v1/jobs/(\w+)/files/([^/]+)")

# JSON may escape a slash, and orjson never does. So this reads as a data address, and no text can pass for one.
_INLINE = rb'"data:image\/png;base64,'
_INLINE_PICTURE = re.compile(re.escape(_INLINE) + rb'([^"]*)"')


def inline_picture(png: bytes) -> bytes:
    """The JSON of a picture on its way from the model to the commit."""
    return _INLINE + base64.b64encode(png) + b'"'


def has_pictures(result: bytes) -> bool:
    return _INLINE in result


def take_pictures(id: str, result: bytes, pictures: list[bytes]) -> bytes:
    """Moves the result's pictures to the end of `pictures`, and leaves their addresses."""

    def take(found: re.Match[bytes]) -> bytes:
        pictures.append(base64.b64decode(found[1]))
        return f'"/v1/jobs/{id}/files/{len(pictures) - 1}.png"'.encode()

    return _INLINE_PICTURE.sub(take, result)


def _picture_key(pointer: str, number: object) -> str:
    return f"{pointer.removesuffix('.json')}.{number}.png"


def put_result(blobs: Blobs, id: str, token: str, outcome: bytes, pictures: list[bytes]) -> str:
    """Writes a result and its pictures. Returns the key for the job's record to point to."""
    pointer = f"results/{id}.{token}.json"
    for number, picture in enumerate(pictures):
        blobs.put(_picture_key(pointer, number), picture)
    blobs.put(pointer, outcome)
    return pointer


def read_picture(blobs: Blobs, pointer: str, name: str) -> bytes:
    found = re.fullmatch(r"([0-9]{1,9})\.png", name)
    if not (pointer and found and blobs.exists(key := _picture_key(pointer, found[1]))):
        raise JobError("not_found", f"the job has no file {name!r}")
    return blobs.read(key)


def delete_result(blobs: Blobs, pointer: str) -> None:
    """From the last picture to the first, so that a second try finds those that are left."""
    keys = itertools.takewhile(blobs.exists, (_picture_key(pointer, number) for number in itertools.count()))
    for key in reversed([pointer, *keys]):
        blobs.delete(key)
