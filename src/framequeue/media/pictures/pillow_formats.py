"""The formats that Pillow reads, and what their headers say about orientation and colour."""

import os
from itertools import islice
from typing import BinaryIO

import pillow_heif
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from framequeue.media.boxes import nested_boxes, read_at
from framequeue.media.colour import ColourTags
from framequeue.media.geometry import EXIF_TURNS, Size, reduced
from framequeue.media.pictures.depth import to_8_bit
from framequeue.media.pictures.picture import Picture
from framequeue.media.refusals import MAX_PIXELS, check_pixels, unsupported

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM")
_MOST_THUMBNAIL_PAGES = 4
_TIFF_CODECS_LEFT_OUT = ("webp", "tiff_sgilog", "tiff_sgilog24")  # of the libtiff that Pillow brings

# Pillow has these settings only for the whole process. Its own limit would refuse a 200 MP phone photo.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
Image.init()
# An embedded thumbnail is too lossy to stand in for a reduced decode.
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def pillow_formats(head: bytes) -> list[str]:
    """The formats whose files start like this."""
    if head.startswith(b"BM") and any(head[15:18]):  # Any text may start so, but then gives no header's length.
        return []
    recognisers = ((name, Image.OPEN[name][1]) for name in FORMATS if name in Image.OPEN)
    return [name for name, recognise in recognisers if recognise and recognise(head[:16]) is True]


def open_image(file: BinaryIO) -> ImageFile:
    """Read a picture's header. Unlike `Image.open`, this raises the reason why it cannot be read."""
    # The AVIF library would refuse a huge picture without saying why.
    for size in _properties(file, b"ispe", 12):
        check_pixels(int.from_bytes(size[4:8]), int.from_bytes(size[8:]))
    *likely, last = pillow_formats(read_at(file, 0, 18))
    try:
        image = Image.open(file, formats=likely)
    except UnidentifiedImageError:
        file.seek(0)
        image = Image.OPEN[last][0](file, "")
    if isinstance(image, TiffImageFile):
        pages = islice(ImageSequence.Iterator(image), _MOST_THUMBNAIL_PAGES)
        if all(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1 for _ in pages):
            image.seek(0)  # Every page calls itself a reduced copy.
        # A tile is decoded whole, however little of it the picture covers.
        check_pixels(*(image.tag_v2.get(tag, 0) for tag in (ExifTags.Base.TileWidth, ExifTags.Base.TileLength)))
    check_pixels(*image.size)
    return image


class PillowPicture(Picture):
    def __init__(self, file: BinaryIO) -> None:
        self._image = image = open_image(file)
        super().__init__(image.size, upright_turn(image), image.info.get("icc_profile"), colour_tags(image, file))

    def _decode(self, least: Size) -> Image.Image:
        try:
            self._image.load()
        except OSError as error:
            if (compression := self._image.info.get("compression")) in _TIFF_CODECS_LEFT_OUT:
                raise unsupported(f"TIFF with {compression} compression is not supported") from error
            raise
        image = reduced(to_8_bit(self._image), least)
        return image.copy() if image is self._image else image


def _properties(file: BinaryIO, kind: bytes, length: int) -> list[bytes]:
    """The start of each such property of a HEIC or AVIF file."""
    if read_at(file, 4, 4) != b"ftyp":
        return []
    found = nested_boxes(file, 0, file.seek(0, os.SEEK_END), b"meta", b"iprp", b"ipco", kind)
    return [read_at(file, box.start, length) for box in found]


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow turns these itself
        return None
    if image.format == "PNG":  # its EXIF may follow the pixels, whose faults must not be ignored below
        image.load()
    try:
        return EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata raises many types, and the picture is still good
        return None


def colour_tags(image: Image.Image, file: BinaryIO) -> ColourTags | None:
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
