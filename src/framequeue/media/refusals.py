"""Why a file is refused, and the translation of the decoders' exceptions into those reasons."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from av.error import FFmpegError
from PIL import Image

from framequeue.schema.errors import JobError

MAX_PIXELS = 300_000_000
MAX_SIDE = 250_000  # Each row, and each weight of a resize, takes memory of its own.
MAX_VIDEO_FRAMES = 20_000_000
# How the decoders say that a sound file uses a part of its format that they lack.
_NOT_SUPPORTED = re.compile(
    "(?i)unsupported|not supported|cannot handle|unknown (pixel mode|compression|data org|raw mode)"
    "|not available|not (yet )?implemented|no decoding plugin|not identified"
)


def truncated() -> JobError:
    return JobError("truncated", "The file is truncated: it ends early. Upload or copy it again.")


def corrupt(detail: str) -> JobError:
    return JobError("corrupt_media", f"The file is damaged or truncated and cannot be decoded: {detail}.")


def unsupported(cause: str) -> JobError:
    return JobError("unsupported_media", f"The file cannot be read: {cause}.")


def unknown_format() -> JobError:
    return unsupported("it is not an image or a video in a supported format")


def too_large(found: str) -> JobError:
    return JobError("too_large", f"The picture is too large: {found}; the limit is {MAX_PIXELS:,} pixels.")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_large(f"{width} x {height} pixels")
    if max(width, height) > MAX_SIDE:
        raise JobError("too_large", f"The picture has {width} x {height} pixels; the limit is {MAX_SIDE:,} a side.")


def check_frame_count(count: int) -> None:
    if count > MAX_VIDEO_FRAMES:
        raise JobError("too_large", f"The video has {count:,} frames; the limit is {MAX_VIDEO_FRAMES:,}.")


@contextmanager
def refusing_bad_content() -> Iterator[None]:
    """Decoders raise almost any type on bad bytes. Only a failure to read the file itself passes through."""
    try:
        yield
    except JobError:
        raise
    except MemoryError as error:
        raise JobError("too_large", "The file is too large: decoding it takes more than a decoder's memory.") from error
    except FFmpegError as error:
        raise _decoder_refusal(str(error.strerror)) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise too_large("its header declares too many pixels") from error
    except Exception as error:
        # EINVAL is a seek to an impossible offset that the content asked for.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        if isinstance(
            error.__cause__, KeyError
        ):  # A header names a compression or a mode that Pillow has no entry for.
            raise _decoder_refusal(f"unsupported value {error}") from error
        raise _decoder_refusal(str(error).strip(" .\n") or type(error).__name__) from error


def _decoder_refusal(message: str) -> JobError:
    if "truncated" in message.lower():
        return truncated()
    if _NOT_SUPPORTED.search(message):
        return unsupported(f"this variant of its format is not supported ({message})")
    return corrupt(message)
