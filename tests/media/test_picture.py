"""Pictures from other encoders than the corpus's, and reduced decoding."""

import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from framequeue.media import open_media
from tests.media.handmade import linear_grey_profile
from tests.media.making import (
    BT2020,
    HLG,
    PATCHES,
    PQ,
    card,
    difference,
    in_hdr,
    patches_of,
    read_picture,
    saved,
    texture,
)

RAMP = np.tile(np.arange(256), (8, 1))
P3, SRGB_CURVE = 12, 13


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", [2, 5, 6, 8])
def test_orientation_is_applied_once(format, orientation):
    stored = card(5)
    stored.info["exif"] = oriented(orientation).tobytes()
    upright = ImageOps.exif_transpose(stored)
    with open_media(BytesIO(saved(card(5), format, exif=oriented(orientation)))) as picture:
        image = ImageOps.exif_transpose(picture.read())
    assert image.size == (picture.info.width, picture.info.height) == upright.size
    assert difference(image, upright) < 6


@pytest.mark.parametrize(
    ("levels", "format"),
    [
        ((RAMP / 255).astype(np.float32), "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        ((RAMP * 257).astype(np.int32), "TIFF"),
        ((RAMP * 257).astype(np.uint16), "PPM"),
        ((RAMP * 257).astype(np.uint16), "JPEG2000"),
    ],
)
def test_deep_grey_is_scaled(levels, format):
    assert (np.asarray(read_picture(saved(Image.fromarray(levels), format)))[..., 1] == RAMP).all()


def test_deep_grey_keeps_its_transparent_level():
    image = read_picture(saved(Image.fromarray((RAMP * 257).astype(np.uint16)), "PNG", transparency=0))
    assert [image.getpixel((x, 0)) for x in (0, 1)] == [(255, 255, 255), (1, 1, 1)]


@pytest.mark.parametrize(("mode", "expected"), [("L", 188), ("LA", 188), ("RGB", 128)])
def test_a_grey_profile_applies_to_grey_pictures_only(mode, expected):
    data = saved(Image.new("L", (8, 8), 128).convert(mode), "PNG", icc_profile=linear_grey_profile())
    assert read_picture(data).getpixel((0, 0)) == pytest.approx((expected,) * 3, abs=1)


def tagged(image, format, primaries, transfer):
    if format == "HEIF":
        return saved(image, format, quality=95, color_primaries=primaries, transfer_characteristics=transfer)
    if format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return saved(image, format, pnginfo=chunks)
    before, _, after = saved(image, format, quality=95).partition(b"nclx")
    return before + b"nclx" + struct.pack(">2H", primaries, transfer) + after[4:]


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "PNG"])
def test_display_p3_tags_are_honoured(format):
    image = read_picture(tagged(Image.new("RGB", (64, 64), (184, 56, 49)), format, P3, SRGB_CURVE))
    assert image.getpixel((9, 9)) == pytest.approx((200, 40, 40), abs=4)


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_is_tone_mapped(format, transfer):
    signal = Image.fromarray(np.rint(in_hdr(card(), transfer) * 255).astype(np.uint8))
    assert difference(patches_of(read_picture(tagged(signal, format, BT2020, transfer))), PATCHES) < 4


@pytest.mark.parametrize("format", ["JPEG", "BMP", "TIFF"])
def test_a_reduced_picture_resizes_to_the_same_picture(format):
    shown_at = (32, 64)
    with open_media(BytesIO(saved(texture((1601, 1003)), format, exif=oriented(6)))) as picture:
        reduced, full = picture.read(shown_at), picture.read()
    assert full.size == (picture.info.width, picture.info.height)
    assert 3 <= min(side / final for side, final in zip(reduced.size, shown_at, strict=True)) < 6
    assert difference(full.resize(shown_at), reduced.resize(shown_at)) < 0.6


def test_a_web_size_picture_is_not_reduced():
    assert read_picture(saved(card(size=(1280, 853)), "JPEG"), (224, 224)).size == (1280, 853)


def test_a_200_megapixel_photo_is_read():
    with open_media(BytesIO(saved(Image.new("L", (16320, 12240), 90), "JPEG"))) as picture:
        assert (picture.info.width, picture.info.height) == (16320, 12240)
        assert picture.read((224, 224)).getpixel((5, 5)) == (90, 90, 90)
