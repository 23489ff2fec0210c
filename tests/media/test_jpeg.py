"""A JPEG is read if all of its pixels are there, whatever else is wrong, and refused if some are not."""

import struct
from io import BytesIO

import pytest
from PIL import ExifTags, Image

from framequeue.media import open_media
from tests.media.making import card, difference, encoded, read_picture, refusal_of, saved, texture

END = b"\xff\xd9"
KINDS = {
    "baseline": {},
    "optimised": {"optimize": True},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
    "grey": {"mode": "L"},
    "cmyk": {"mode": "CMYK"},
}


@pytest.fixture(params=KINDS)
def whole(request):
    options = dict(KINDS[request.param])
    return saved(texture((320, 240)).convert(options.pop("mode", "RGB")), "JPEG", **options)


def with_harmless_flaws(data):
    """Stray bytes between segments and, in a sequential file, the scan header of Samsung's phones."""
    data = data.replace(b"\xff\xdb", b"stray\xff\xdb", 1)
    return data if b"\xff\xc2\0\x11" in data else data.replace(b"\x00\x3f\x00", bytes(3), 1)


@pytest.mark.parametrize("share", [0.35, 0.7, 0.98])
@pytest.mark.parametrize("flaw", [bytes, with_harmless_flaws])
@pytest.mark.parametrize("filling", ["nothing", "end marker", "zeros", "zeros and an end marker", "many zeros"])
def test_data_that_stops_early_is_refused(whole, share, flaw, filling):
    kept = int(len(whole) * share)
    zeros = bytes(100_000 if "many" in filling else len(whole) - kept) * ("zeros" in filling)
    assert refusal_of(flaw(whole[:kept]) + zeros + END * ("end" in filling)).code == "truncated"


def test_a_progressive_file_cut_between_its_scans_is_refused():
    data = saved(texture((320, 240)), "JPEG", progressive=True)
    assert refusal_of(data[: data.rindex(b"\xff\xc4")]).code == "truncated"


def test_a_lost_stretch_is_refused():
    data = saved(texture((640, 480)), "JPEG")
    assert refusal_of(data[:8192] + bytes(16384) + data[8192 + 16384 :]).code == "truncated"


@pytest.mark.parametrize("shown_at", [None, (24, 24)])
@pytest.mark.parametrize("ending", ["nothing", "zeros", "zeros and an end marker", "a video"])
def test_a_whole_picture_is_read_however_it_ends(whole, ending, shown_at):
    trailer = b"SEFHSEFT" + encoded(frames=[card()]) if ending == "a video" else bytes(999) * ("zeros" in ending)
    flawed = with_harmless_flaws(whole[:-2]) + trailer + END * ("end" in ending)
    assert difference(read_picture(flawed, shown_at), read_picture(whole, shown_at)) == 0


@pytest.mark.parametrize("flaw", [bytes, with_harmless_flaws])
def test_a_flat_picture_whose_data_is_all_zeros_is_read(flaw):
    data = saved(Image.new("RGB", (800, 600), (128, 128, 128)), "JPEG", optimize=True)
    assert bytes(1000) in data
    assert read_picture(flaw(data)).getpixel((799, 599)) == (128, 128, 128)


def test_exif_that_pillow_gives_up_on_still_turns_the_picture():
    entries = struct.pack("<2HI4s2HI4s", ExifTags.Base.Orientation, 3, 1, b"\6", 0x11A, 2, 0, b"")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    assert read_picture(saved(card(), "JPEG", exif=exif)).size == (96, 160)


def test_pictures_that_a_photo_carries_do_not_make_it_a_video():
    photo = saved(card(), "JPEG")
    with_depth_maps = photo + photo + saved(card().convert("L"), "JPEG")
    in_stereo = saved(card(), "MPO", save_all=True, append_images=[card(1), card(2)])
    for data in (with_depth_maps, in_stereo):
        with open_media(BytesIO(data)) as picture:
            assert picture.info.kind == "image"
