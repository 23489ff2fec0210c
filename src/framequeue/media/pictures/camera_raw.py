"""Camera RAW files, developed by LibRaw."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import chain
from typing import BinaryIO

import rawpy
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from framequeue.media.boxes import read_at
from framequeue.media.geometry import EXIF_TURNS, Size, reduced
from framequeue.media.pictures.picture import Picture
from framequeue.media.pictures.pillow_formats import open_image
from framequeue.media.refusals import truncated, unsupported
from framequeue.schema.errors import JobError

# By offset: Fujifilm, Olympus, Panasonic, Minolta and Sigma; then Canon's CRW; then CR2, CR3 and Phase One.
_SIGNATURES = {
    0: (b"FUJIFILMCCD-RAW", b"IIRO", b"IIRS", b"MMOR", b"IIU\0", b"\0MRM", b"FOVb"),
    6: (b"HEAPCCDR",),
    8: (b"CR\x02\0", b"crx ", b"IIII"),
}
_TIFF = (b"II*\0", b"MM\0*")
_SENSOR_DATA = (32803, 34892)  # TIFF's names for a colour filter array and for linear RAW.
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # EXIF's, by LibRaw's `flip`.
_SRGB_CURVE = (2.4, 12.92)


def is_camera_raw(file: BinaryIO, head: bytes) -> bool:
    """Most RAW files are TIFFs whose first picture is a thumbnail, with the photo in a directory below it."""
    if any(head.startswith(signatures, offset) for offset, signatures in _SIGNATURES.items()):
        return True
    if not head.startswith(_TIFF):
        return False
    tags = _directory(file)
    is_thumbnail = tags.get(Tag.NewSubfileType, 0) & 1 or Tag.ImageWidth not in tags
    has_photo_below = Tag.SubIFDs in tags and (Tag.Make in tags or Tag.DNGVersion in tags)
    return tags.get(Tag.PhotometricInterpretation) in _SENSOR_DATA or bool(is_thumbnail and has_photo_below)


def _directory(file: BinaryIO, offset: int | None = None) -> ImageFileDirectory_v2:
    tags = ImageFileDirectory_v2(read_at(file, 0, 8))
    file.seek(offset or tags.next)
    tags.load(file)
    return tags


def _lacks_tiles(data: bytes) -> bool:
    """LibRaw notices any other cut, but leaves the missing tiles of a DNG black."""
    first = _directory(file := BytesIO(data))
    directories = [first, *(_directory(file, offset) for offset in first.get(Tag.SubIFDs, ())[:8])]
    tiles = (zip(x.get(Tag.TileOffsets, ()), x.get(Tag.TileByteCounts, ()), strict=False) for x in directories)
    return any(start + length > len(data) for start, length in chain.from_iterable(tiles))


class RawPicture(Picture):
    def __init__(self, data: bytes) -> None:
        if data.startswith(_TIFF) and _lacks_tiles(data):
            raise truncated()
        self._data = data
        with self._opened() as raw:
            sizes = raw.sizes
        stretch = sizes.pixel_aspect
        size = (round(sizes.width * max(1, stretch)), round(sizes.height / min(1, stretch)))
        super().__init__(size, EXIF_TURNS.get(_ORIENTATIONS[sizes.flip & 7]))

    @contextmanager
    def _opened(self) -> Iterator[rawpy.RawPy]:
        try:
            with rawpy.imread(BytesIO(self._data)) as raw:
                yield raw
        except rawpy.LibRawFileUnsupportedError as error:
            raise unsupported("this camera's RAW format is not supported; export the photo as JPEG") from error
        except rawpy.LibRawIOError as error:
            raise truncated() from error

    def _decode(self, least: Size) -> Image.Image:
        width, height = self._stored_size
        if 2 * least[0] <= width and 2 * least[1] <= height:
            return reduced(self._preview(least) or self._develop(half_size=True), least)
        return self._develop(half_size=False)

    def _develop(self, *, half_size: bool) -> Image.Image:
        try:
            with self._opened() as raw:
                pixels = raw.postprocess(half_size=half_size, use_camera_wb=True, user_flip=0, gamma=_SRGB_CURVE)
        except JobError as error:
            # LibRaw cannot unpack some new cameras' compression, and those embed the photo at full size.
            half = (self._stored_size[0] // 2, self._stored_size[1] // 2)
            if error.code == "unsupported_media" and (preview := self._preview(half)):
                return preview.resize(self._stored_size)
            raise
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    def _preview(self, least: Size) -> Image.Image | None:
        """The camera's own JPEG, if it shows the whole photo and is large enough."""
        with suppress(rawpy.LibRawError, JobError, OSError, SyntaxError, ValueError), self._opened() as raw:
            thumbnail = raw.extract_thumb()
            if not isinstance(thumbnail.data, bytes):
                return None
            image = open_image(BytesIO(thumbnail.data))
            width, height = self._stored_size
            has_shape = abs(image.width / image.height * height / width - 1) < 0.03
            if has_shape and image.width >= least[0] and image.height >= least[1]:
                image.draft(None, least)
                return image.copy()
        return None
