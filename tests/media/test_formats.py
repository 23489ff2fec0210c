"""Camera RAW, JPEG XL and Photoshop, and what goes behind a transparent picture."""

from io import BytesIO

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from framequeue.media import open_media
from tests.media.handmade import camera_raw, linear_grey_profile, photoshop
from tests.media.making import (
    PATCHES,
    card,
    code_of,
    difference,
    encoded,
    first_frame,
    linear,
    patches_of,
    read_picture,
    refusal_of,
    saved,
    texture,
)


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_raw_file_gives_the_photo_and_not_its_thumbnail(orientation):
    stored = card(5, (640, 384)).rotate({1: 0, 3: 180, 6: 90, 8: -90}[orientation], expand=True)
    with open_media(BytesIO(camera_raw(stored, stored.reduce(16), orientation))) as picture:
        full, reduced = picture.read(), picture.read((32, 32))
    assert full.size == (picture.info.width, picture.info.height) == (640, 384)
    assert min(reduced.size) >= 96
    for image in (full, reduced):
        assert code_of(image) == 5
        assert np.abs(patches_of(image) - PATCHES).max() <= 8


@pytest.mark.parametrize(("preview", "code"), [((320, 192), 7), ((80, 48), 5), ((320, 320), 5)])
def test_a_preview_serves_a_reduced_read_if_it_is_large_and_shows_the_whole_photo(preview, code):
    data = camera_raw(card(5, (640, 384)), card(7, preview))
    assert (code_of(read_picture(data, (32, 32))), code_of(read_picture(data))) == (code, 5)


@pytest.mark.parametrize("tiled", [False, True])
def test_a_cut_raw_file_is_refused(tiled):
    data = camera_raw(card(5, (640, 384)), card(), tiled=tiled)
    assert code_of(read_picture(data)) == 5
    assert refusal_of(data[:200_000]).code == "truncated"


def test_a_tiff_from_a_camera_is_no_raw_file_and_its_thumbnail_is_passed_over():
    thumbnail, photo = card(1, (40, 24)), card(5)
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1, ExifTags.Base.Make: "Maker"}}
    photo.encoderinfo = {"tiffinfo": {}}
    data = saved(thumbnail, "TIFF", save_all=True, append_images=[photo], **thumbnail.encoderinfo)
    assert difference(read_picture(data), photo) == 0


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.parametrize("size", [(160, 96), (161, 99), (96, 96), (700, 20)])
@pytest.mark.parametrize(("kind", "depth"), [("u1", 8), ("u2", 10), ("u2", 16)])
def test_jpeg_xl_of_any_depth(kind, depth, size, container):
    levels = np.asarray(card(5, size)) / 255 if depth == 8 else linear(card(5, size))  # As the encoder labels them.
    samples = (levels * (2**depth - 1)).round().astype(kind)
    data = imagecodecs.jpegxl_encode(samples, lossless=True, bitspersample=depth, usecontainer=container, effort=1)
    with open_media(BytesIO(data)) as picture:
        assert (picture.info.width, picture.info.height) == size
        assert difference(picture.read(), card(5, size)) < (0.01 if depth == 8 else 0.5)


def test_jpeg_xl_in_floats_is_brought_to_srgb():
    data = imagecodecs.jpegxl_encode(np.full((16, 16, 3), 0.216, np.float32), lossless=True)
    assert read_picture(data).getpixel((5, 5)) == pytest.approx((128, 128, 128), abs=1)


def test_the_colour_profile_of_jpeg_xl_is_applied():
    jpeg = saved(Image.new("L", (16, 16), 128), "JPEG", icc_profile=linear_grey_profile())
    data = imagecodecs.jpegxl_encode_jpeg(jpeg).replace(b"jbrd", b"free")  # No longer a JPEG that can be unpacked.
    assert read_picture(data).getpixel((5, 5)) == pytest.approx((188, 188, 188), abs=2)


def test_a_jpeg_repacked_as_jpeg_xl_gives_the_same_picture():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    jpeg = saved(texture((160, 96)), "JPEG", exif=exif)
    assert difference(read_picture(imagecodecs.jpegxl_encode_jpeg(jpeg)), read_picture(jpeg)) == 0


def test_jpeg_xl_that_is_cut_or_animated_is_refused_by_name():
    pixels = np.asarray(texture((160, 96)))
    assert refusal_of(imagecodecs.jpegxl_encode(pixels)[:2000]).code == "truncated"
    refusal = refusal_of(imagecodecs.jpegxl_encode(np.stack([pixels] * 2)))
    assert (refusal.code, "animated JPEG XL" in refusal.message) == ("unsupported_media", True)


@pytest.mark.parametrize("depth", [8, 16])
def test_a_photoshop_document_gives_its_flat_picture(depth):
    assert difference(read_picture(photoshop(card(5), depth)), card(5)) <= 1


def logo(*colours):
    """Bars side by side, on transparency."""
    image = Image.new("RGBA", (640, 320))
    for number, colour in enumerate(colours):
        ImageDraw.Draw(image).rectangle((40 + 200 * number, 80, 160 + 200 * number, 240), colour)
    return image


WRITERS = {
    **{name: lambda image, name=name: saved(image, name) for name in ("PNG", "WEBP", "GIF", "TIFF", "AVIF")},
    "JPEG XL": lambda image: imagecodecs.jpegxl_encode(np.asarray(image), effort=1),
    "Photoshop": photoshop,
}


@pytest.mark.parametrize("format", WRITERS)
def test_a_white_logo_shows(format):
    image = read_picture(WRITERS[format](logo("white")))
    assert min(image.getpixel((100, 160))) - max(image.getpixel((5, 5))) > 240


@pytest.mark.parametrize("shown_at", [None, (32, 32)])
@pytest.mark.parametrize(
    ("colours", "background"),
    [
        (["black"], 255),
        (["red", "blue"], 255),
        (["lightyellow"], 0),
        ([(255, 255, 255, 90)], 0),
        (["white", "white", "red"], 0),
        (["white", "black"], 128),
    ],
)
def test_the_background_is_white_unless_that_hides_something(colours, background, shown_at):
    assert read_picture(saved(logo(*colours), "PNG"), shown_at).getpixel((1, 1)) == (background,) * 3


@pytest.mark.parametrize(("inside", "rim", "width"), [("white", "black", 30), ("black", "white", 1)])
def test_white_inside_a_shape_or_as_a_fringe_keeps_a_white_background(inside, rim, width):
    shape = ImageOps.expand(Image.new("RGBA", (150, 150), inside), width, rim)
    assert read_picture(saved(ImageOps.expand(shape, 40, (0, 0, 0, 0)), "PNG")).getpixel((1, 1)) == (255,) * 3


def test_white_titles_in_a_transparent_video_show():
    frame = first_frame(encoded("mov", "qtrle", [logo("white")] * 2, pix_fmt="argb"))
    assert (frame.getpixel((100, 160)), frame.getpixel((5, 5))) == ((255,) * 3, (0,) * 3)
