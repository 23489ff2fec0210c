"""A still picture, or the first frame of an animation."""

import os
from typing import BinaryIO

import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from framequeue.jobs.media import MediaInfo
from framequeue.media.boxes import nested_boxes, read_at
from framequeue.media.colour import ColourTags, to_srgb
from framequeue.media.depth import to_8_bit
from framequeue.media.geometry import Size, least_stored_size, reduced, turned
from framequeue.media.refusals import MAX_PIXELS, check_pixels, corrupt, refusing_bad_content

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM")

_EXIF_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow has these settings only for the whole process. Its own limit would refuse a 200 MP phone photo.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
Image.init()
# An embedded thumbnail is too lossy to stand in for a reduced decode.
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def is_picture(file: BinaryIO) -> bool:
    head = read_at(file, 0, 16)
    recognisers = (Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN)
    return any(recognise(head) is True for recognise in recognisers if recognise)


class Picture:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        with refusing_bad_content():
            image = self._open()
            self._turn = _upright_turn(image)
            self._tags = _colour_tags(image, file)
        self._unread: Image.Image | None = image
        width, height = turned(image.size, self._turn)
        self.info = MediaInfo(kind="image", width=width, height=height)

    def read(self, shown_at: Size | None = None) -> Image.Image:
        """The upright sRGB picture: at full size, or as small as a later resize to `shown_at` allows."""
        least = least_stored_size(shown_at, self._turn) if shown_at else None
        with refusing_bad_content():
            # Pillow decodes an opened picture once, at one scale.
            source, self._unread = self._unread or self._open(), None
            image = _decode(source, least)
            image = to_srgb(image, source.info.get("icc_profile"), self._tags)
            if self._turn is not None:
                image = image.transpose(self._turn)
            image = image.copy() if image is source else image  # An opened image still depends on its `info`.
            image.info = {}  # Whoever saves or shows the result must not apply the orientation or profile again.
        return image

    def _open(self) -> Image.Image:
        # The AVIF library would refuse a huge picture without saying why.
        for size in _properties(self._file, b"ispe", 12):
            check_pixels(int.from_bytes(size[4:8]), int.from_bytes(size[8:]))
        try:
            image = Image.open(self._file, formats=[name for name in FORMATS if name in Image.OPEN])
        except UnidentifiedImageError as error:
            raise corrupt("it is not an image with a readable header and a supported kind of pixel") from error
        check_pixels(*image.size)
        if isinstance(image, TiffImageFile):  # A tile is decoded whole, however little of it the picture covers.
            check_pixels(*(image.tag_v2.get(tag, 0) for tag in (ExifTags.Base.TileWidth, ExifTags.Base.TileLength)))
        return image


def _properties(file: BinaryIO, kind: bytes, length: int) -> list[bytes]:
    """The start of each such property of a HEIC or AVIF file."""
    if read_at(file, 4, 4) != b"ftyp":
        return []
    found = nested_boxes(file, 0, file.seek(0, os.SEEK_END), b"meta", b"iprp", b"ipco", kind)
    return [read_at(file, box.start, length) for box in found]


def _decode(image: Image.Image, least: Size | None) -> Image.Image:
    drafted = image.draft(None, least) if least else None
    image.load()
    image = to_8_bit(image)
    return reduced(image, least, drafted[1][2:] if drafted else None) if least else image


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow turns these itself
        return None
    if image.format == "PNG":  # its EXIF may follow the pixels, whose faults must not be ignored below
        image.load()
    try:
        return _EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata raises many types, and the picture is still good
        return None


def _colour_tags(image: Image.Image, file: BinaryIO) -> ColourTags | None:
    """Pillow reports the tags of neither PNG nor AVIF. They overrule a profile only in PNG."""
    if image.format == "PNG":
        tags = read_at(file, 0, 2**16).partition(b"IDAT")[0].partition(b"\0\0\0\4cICP")[2]
        return ColourTags(*tags[:2]) if tags else None
    if image.info.get("icc_profile"):
        return None
    if nclx := image.info.get("nclx_profile"):
        return ColourTags(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format == "AVIF":
        for tags in _properties(file, b"colr", 8):
            if tags.startswith(b"nclx"):
                return ColourTags(int.from_bytes(tags[4:6]), int.from_bytes(tags[6:]))
    return None
