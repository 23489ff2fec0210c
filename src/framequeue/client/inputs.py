"""What callers may give as an input, and how each kind travels."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol, TypeAlias

import httpx

from framequeue.client.connection import BaseConnection
from framequeue.client.open_files import copy_of, turn_at
from framequeue.schema.errors import JobError
from framequeue.schema.file_names import why_passed_over
from framequeue.schema.request import Input

if TYPE_CHECKING:
    from PIL.Image import Image


class UploadFile(Protocol):
    """FastAPI's and Starlette's, whose own methods are coroutines."""

    file: BinaryIO
    filename: str | None


PathName: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = "PathName | bytes | BinaryIO | UploadFile | Image | Input"

# Files in this range go straight to the store. S3 takes no more in one PUT.
PRESIGNED_BYTES = range(32 * 2**20, 5 * 10**9)
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class File(NamedTuple):
    content: BinaryIO
    ending: str = ""  # Only a hint of the cost: a whole name need not be text that can be sent.

    @property
    def size(self) -> int:
        return self.content.seek(0, os.SEEK_END)


def is_address(name: str) -> bool:
    return bool(re.match(r"(?i)[a-z][a-z0-9]+://|data:|/v1/jobs/\w+/files/", name))


def address(given: PathName) -> str:
    """A path becomes a file address."""
    return given if isinstance(given, str) and is_address(given) else Path(given).expanduser().resolve().as_uri()


def media_in(folder: Path) -> Iterator[Path]:
    """Passes over hidden files and those whose names say that they are something else."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not why_passed_over(path.relative_to(folder).as_posix()):
            yield path


def open_source(source: Source) -> Input | File:
    """The caller closes a file's `content`."""
    if isinstance(source, Input):
        return source
    if isinstance(source, str) and is_address(source):
        return Input(url=source)
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(os.path.expanduser(source)))  # noqa: PTH111  (Path's raises for a name like "~a.jpg")
    if isinstance(source, bytes | bytearray | memoryview):
        return File(BytesIO(source))
    # Before `read`, and by an attribute, since Pillow need not be installed.
    if hasattr(source, "getexif"):
        format = "PNG" if source.mode in PNG_MODES else "TIFF"  # type: ignore[union-attr]
        with turn_at(source):
            source.save(encoded := BytesIO(), format, exif=source.getexif(), compress_level=1)  # type: ignore[union-attr]
        return File(encoded)
    if hasattr(source, "file") and hasattr(source, "filename"):
        return File(copy_of(source.file), _ending(Path(source.filename or "")))
    if hasattr(source, "read"):
        return File(copy_of(source))
    kinds = "a path, an address, bytes, an open file, an UploadFile, a PIL image or an Input"
    raise TypeError(f"an input is {kinds}, not {type(source).__name__}; give several as separate arguments")


def _open_path(path: Path) -> File:
    try:
        content: BinaryIO = path.open("rb")
        if not content.seekable():  # A pipe could not be sent a second time.
            with content as pipe:
                content = BytesIO(pipe.read())
    except OSError as error:
        hint = "; words go in as `text`" if " " in path.name and not path.suffix else ""
        raise JobError("input_not_found", f"{error.strerror}: {path}{hint}") from error
    return File(content, _ending(path))


def _ending(path: Path) -> str:
    return re.sub(r"[^.\w]", "", path.suffix, flags=re.ASCII)


def inline(source: Source) -> Input:
    """For the routes that take JSON only."""
    if isinstance(opened := open_source(source), Input):
        return opened
    with opened.content as content:
        content.seek(0)
        return Input(url="data:;base64," + base64.b64encode(content.read()).decode())


def _digest(file: File, idempotency_key: str) -> str:
    file.content.seek(0)
    return str(hashlib.file_digest(file.content, lambda: hashlib.sha256(idempotency_key.encode())).hexdigest())  # type: ignore[call-overload]


async def upload(service: BaseConnection[Any], file: File, idempotency_key: str | None = None) -> Input | None:
    """None if the store does not take it from here, as when only the service can reach that."""
    headers = {}
    if idempotency_key:  # The same address again, or the job would count as a different request.
        headers["Idempotency-Key"] = await service.call_blocking(_digest, file, idempotency_key)
    granted = (await service.send("POST", "/v1/uploads", headers=headers, params={"size": file.size})).json()
    target = granted["upload_url"]
    # Behind a proxy, the API does not know the scheme and the prefix by which we reach it.
    if own := re.search(r"/v1/uploads/[\w.-]+\?signature=.*", target):
        target = service.location.url.rstrip("/") + own[0]
    length = {"Content-Length": str(file.size)}
    file.content.seek(0)
    request = service.http.build_request("PUT", target, content=file.content, headers=length)
    with suppress(httpx.TransportError):
        if (await service.exchange(request)).is_success:
            return Input(url=granted["url"])
    return None
