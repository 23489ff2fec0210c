"""The size, orientation and colour of video frames."""

from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest
from av.video.reformatter import Colorspace
from PIL import Image, ImageOps

from framequeue.media import open_media
from tests.media.handmade import cropped_webm, dolby_vision, with_clean_aperture
from tests.media.making import (
    BT2020,
    HLG,
    PATCHES,
    PQ,
    card,
    code_of,
    difference,
    encoded,
    first_frame,
    in_hdr,
    patches_of,
    refusal_of,
    texture,
)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_and_pixel_aspect_combine(degrees, mirrored):
    upright = card(5).transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else card(5)
    stored = upright.rotate(-degrees, expand=True)
    data = encoded(
        frames=[stored.resize((stored.width // 2, stored.height))],
        sample_aspect_ratio=Fraction(2),
        prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    with open_media(BytesIO(data)) as video:
        (frame,) = video.read(video.pick(1))
    assert frame.size == (video.info.width, video.info.height) == (160, 96)
    assert code_of(frame) == 5
    assert np.abs(patches_of(frame) - PATCHES).max() <= 6


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_is_tone_mapped(transfer):
    signal = av.VideoFrame.from_ndarray((in_hdr(card(), transfer) * 65535).astype(np.uint16), "rgb48le")
    frame = signal.reformat(format="yuv420p10le", dst_colorspace=Colorspace.BT2020, dst_color_range="MPEG")
    tags = {"color_primaries": BT2020, "color_trc": transfer, "colorspace": BT2020}
    shown = first_frame(encoded(frames=[frame], pix_fmt="yuv420p10le", options={"qp": "4"}, **tags))
    assert np.abs(patches_of(shown) - PATCHES).max() <= 6
    assert 220 < min(shown.getpixel((80, 80))) < 250  # white leaves room for highlights


@pytest.mark.parametrize(
    ("format", "codec", "pixels"),
    [("webm", "libvpx-vp9", "yuva420p"), ("mov", "prores_ks", "yuva444p10le"), ("mov", "qtrle", "argb")],
)
def test_transparent_video_goes_over_white(format, codec, pixels):
    image = Image.new("RGBA", (64, 64), (200, 40, 40, 255))
    image.paste((0, 0, 0, 0), (0, 0, 32, 64))
    frame = first_frame(encoded(format, codec, [image] * 2, pix_fmt=pixels))
    assert frame.getpixel((8, 8)) == pytest.approx((255, 255, 255), abs=2)
    assert frame.getpixel((56, 8)) == pytest.approx((200, 40, 40), abs=6)


BORDERED = ImageOps.expand(card(5), (8, 16, 24, 0), "magenta")


@pytest.mark.parametrize("degrees", [0, 90])
def test_a_clean_aperture_is_applied_before_turning(degrees):
    mov = encoded("mov", frames=[BORDERED] * 2, prepare=lambda stream: stream.set_display_rotation(degrees))
    with open_media(BytesIO(with_clean_aperture(mov, 160, 96, rightwards=-8, downwards=8))) as video:
        (frame,) = video.read(video.pick(1))
    assert frame.size == (video.info.width, video.info.height)
    assert difference(frame, card(5).rotate(degrees, expand=True)) < 3


def test_a_pixel_crop_is_applied():
    assert difference(first_frame(cropped_webm([BORDERED] * 2, 8, 16, 24, 0)), card(5)) < 3


def test_a_crop_that_reaches_outside_the_frame_is_ignored():
    assert first_frame(with_clean_aperture(encoded("mov", frames=[card()]), 200, 96, 0, 0)).size == (160, 96)


def test_dolby_vision_is_refused_by_name_unless_it_also_plays_as_hdr10():
    refusal = refusal_of(dolby_vision([card(5)] * 3, profile=5))
    assert (refusal.code, "Dolby Vision" in refusal.message) == ("unsupported_media", True)
    assert code_of(first_frame(dolby_vision([card(5)] * 3, profile=8))) == 5


def test_a_reduced_frame_resizes_to_the_same_picture():
    data = encoded(frames=[texture((1280, 720))], prepare=lambda stream: stream.set_display_rotation(90))
    full, reduced = first_frame(data), first_frame(data, (64, 96))
    assert full.size == (720, 1280)
    assert reduced.size == (240, 427)
    assert difference(full.resize((64, 96)), reduced.resize((64, 96))) < 1
    assert first_frame(data, (224, 224)).size == full.size
