"""The media reader, on generated files."""

from bisect import bisect_right
from fractions import Fraction
from functools import cache
from io import BytesIO
from itertools import accumulate
from typing import get_args

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from framequeue.media import Picture, open_media
from framequeue.schema.errors import JobError
from framequeue.schema.media import Sampling
from tests.media.making import card, code_of, encoded, saved
from tests.media.test_refusals import PICTURES, VIDEOS, sample
from tests.support.effort import examples

pytestmark = pytest.mark.generated

# From the upright picture to what a file with each EXIF orientation stores.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}
# Each with whether it can hold frames at uneven times.
ENCODINGS = {
    ("mp4", "libx264"): True,
    ("mov", "mpeg4"): True,
    ("matroska", "libx264"): True,
    ("webm", "libvpx"): True,
    ("mpegts", "libx264"): True,
    ("flv", "libx264"): True,
    ("mpegts", "mpeg2video"): False,
    ("avi", "mpeg4"): False,
    ("avi", "libx264"): False,
}


@examples(60)
@given(
    format=st.sampled_from(["PNG", "TIFF", "WEBP"]),
    channels=st.integers(1, 4),
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    orientation=st.sampled_from(list(STORED)),
    seed=st.integers(0, 99),
)
def test_a_lossless_picture_comes_back_upright_and_over_one_background(format, channels, size, orientation, seed):
    upright = np.random.default_rng(seed).integers(0, 256, (*size[::-1], channels), np.uint8)
    stored = np.ascontiguousarray(STORED[orientation](upright))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = saved(Image.fromarray(stored[..., 0] if channels == 1 else stored), format, exif=exif, lossless=True)
    colour, alpha = (upright, 1) if channels % 2 else (upright[..., :-1], upright[..., -1:] / 255)
    with open_media(BytesIO(data)) as picture:
        assert (picture.info.width, picture.info.height) == size
        image = np.asarray(picture.read())
    assert min(np.abs(image - (colour * 1.0 * alpha + grey * (1 - alpha))).max() for grey in (255, 0, 128)) <= 1


@examples(40)
@given(
    encoding=st.sampled_from(list(ENCODINGS)),
    rate=st.sampled_from([25, 50]),
    gaps=st.lists(st.sampled_from([1, 1, 1, 2, 7]), min_size=8, max_size=50),
    group=st.integers(1, 20),
    b_frames=st.integers(0, 3),
    count=st.integers(1, 12),
    window=st.tuples(st.floats(0, 0.45), st.floats(0.55, 1.2)),
)
def test_each_sample_is_the_frame_on_screen_at_its_time(encoding, rate, gaps, group, b_frames, count, window):
    ticks = list(accumulate(gaps, initial=0)) if ENCODINGS[encoding] else list(range(len(gaps)))
    frames = [av.VideoFrame.from_image(card(code)) for code in range(len(ticks))]
    for frame, tick in zip(frames, ticks, strict=True):
        frame.pts = tick
    data = encoded(*encoding, frames, rate=rate, gop_size=group, max_b_frames=b_frames)
    with open_media(BytesIO(data)) as video:
        assert ticks[-1] / rate < video.info.duration <= (ticks[-1] + max(gaps)) / rate + 1e-3
        start, end = (share * video.info.duration for share in window)
        span = min(end, video.info.duration) - start
        times = video.pick(count, start, end)
        codes = [code_of(frame) for frame in video.read(times)]
    assert times == pytest.approx([ticks[code] / rate for code in codes], abs=1e-3)
    for part, code in enumerate(codes):
        middle = Fraction(start + span * (part + 0.5) / count) * rate
        assert code in {bisect_right(ticks, middle + rounding) - 1 for rounding in (-0.01, 0.01)}


whole = cache(sample)
places = st.integers(0, 400) | st.integers(-2000, -1) | st.integers(0, 30_000)
numbers = st.sampled_from([b"\0\0\0\0", b"\0\0\0\1", b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff"])
edits = st.lists(st.tuples(places, st.sampled_from([None, None, 0, 50]), st.binary(max_size=8) | numbers), max_size=5)


@pytest.mark.filterwarnings("ignore")
@examples(250)
@given(kind=st.sampled_from([*PICTURES, *VIDEOS]), edits=edits, sampling=st.sampled_from(get_args(Sampling)))
def test_a_damaged_file_gives_whole_pictures_or_a_refusal(kind, edits, sampling):
    data = bytearray(whole(kind))
    for place, removed, added in edits:
        place %= len(data)
        data[place : place + (len(added) if removed is None else removed)] = added
    try:
        with open_media(BytesIO(data)) as media:
            if isinstance(media, Picture):
                images = [media.read((32, 32))]
            else:
                images = list(media.read(times := media.pick(3, sampling=sampling), (32, 32)))
                assert all(0 < cut < media.info.duration for cut in media.cuts())
                assert len(images) == 3 and 0 <= times[0] <= times[1] <= times[2] <= media.info.duration
        assert all(image.mode == "RGB" and min(image.size) for image in images)
    except JobError as refusal:
        assert refusal.code in ("truncated", "unsupported_media", "no_video_stream", "corrupt_media", "too_large")
