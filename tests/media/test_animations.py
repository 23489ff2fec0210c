"""Animated GIF, WebP, PNG and AVIF are videos."""

from io import BytesIO

import pytest
from PIL import Image

from framequeue.media import open_media
from tests.media.making import card, code_of, codes_at, refusal_of, saved

FORMATS = ["GIF", "WEBP", "PNG", "AVIF"]


def animation(format, durations, **options):
    first, *rest = (card(code) for code in range(len(durations)))
    return saved(first, format, save_all=True, append_images=rest, duration=durations, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_each_frame_stays_for_its_own_time(format):
    with open_media(BytesIO(animation(format, [100, 300, 100, 500]))) as video:
        assert video.info.model_dump(exclude_none=True) == {"kind": "video", "width": 160, "height": 96, "duration": 1}
        assert video.pick(5) == pytest.approx([0.1, 0.1, 0.5, 0.5, 0.5])
        assert codes_at(video, video.pick(10)) == [0, 1, 1, 1, 2, 3, 3, 3, 3, 3]
        assert codes_at(video, [0.45]) == [2]


@pytest.mark.parametrize("format", FORMATS[:3])
def test_frames_with_no_duration_play_as_in_a_browser(format):
    with open_media(BytesIO(animation(format, [0, 10, 0]))) as video:
        assert video.info.duration == pytest.approx(0.3)


@pytest.mark.parametrize("format", FORMATS)
def test_where_only_a_picture_will_do_it_is_the_first_frame(format):
    with open_media(BytesIO(animation(format, [100] * 3)), animate=False) as picture:
        assert (picture.info.kind, code_of(picture.read())) == ("image", 0)


def test_a_poster_is_not_part_of_its_animation():
    with open_media(BytesIO(animation("PNG", [100] * 4, default_image=True))) as video:
        assert codes_at(video, video.pick(3)) == [1, 2, 3]


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_animation_is_refused(format):
    data = animation(format, [100] * 8)
    assert refusal_of(data[: len(data) - 30]).code == "truncated"


def test_too_many_frames_are_refused_before_any_is_decoded():
    data = saved(Image.new("P", (1, 1)), "GIF")
    screen, mark, frame = data[:-1].partition(b",")
    huge = screen[:6] + (10_000).to_bytes(2, "little") * 2 + screen[10:] + (mark + frame) * 101
    assert refusal_of(huge).code == "too_large"
