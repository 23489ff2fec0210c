"""Picking and reading frames, across containers and codecs."""

import struct
from io import BytesIO

import av
import numpy as np
import pytest

from framequeue.media import open_media
from framequeue.schema.errors import JobError
from tests.media.handmade import remuxed
from tests.media.making import B_FRAMES, RATE, card, code_of, codes_at, encoded

H264 = {"options": {"x264-params": B_FRAMES}}
OPEN_H264 = {"options": {"x264-params": f"{B_FRAMES}:open-gop=1"}}
HEVC = {"codec": "libx265", "options": {"x265-params": f"{B_FRAMES}:log-level=none"}}
LAYERED_HEVC = {"codec": "libx265", "options": {"x265-params": f"{B_FRAMES}:temporal-layers=3:log-level=none"}}
KINDS = {
    "mp4": H264,
    "mp4 open groups": OPEN_H264,
    "mp4 hevc": HEVC,
    "mp4 hevc in layers": LAYERED_HEVC,
    "mp4 fragmented": {**OPEN_H264, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "mp4 dash": {**H264, "muxing": {"movflags": "frag_keyframe+dash+global_sidx"}},
    "mp4 negative offsets": {**H264, "muxing": {"movflags": "negative_cts_offsets"}},
    "mp4 no edit list": {**H264, "muxing": {"use_editlist": "0"}},
    "mov prores": {"codec": "prores", "pix_fmt": "yuv422p10le"},
    "matroska open groups": OPEN_H264,
    "matroska hevc": HEVC,
    "matroska live": {**H264, "muxing": {"live": "1"}},
    "webm": {"codec": "libvpx-vp9"},
    "avi": H264,
    "avi open groups": OPEN_H264,
    "avi mjpeg": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "avi raw": {"codec": "rawvideo", "pix_fmt": "bgr24"},
    "avi mpeg4": {"codec": "mpeg4", "max_b_frames": 2},
    "mpegts open groups": OPEN_H264,
    "mpegts hevc": HEVC,
    "mpegts camcorder": {**H264, "muxing": {"mpegts_m2ts_mode": "1"}},
    "mpegts interlaced": {"options": {"x264-params": f"{B_FRAMES}:tff=1"}},
    "vob": {"codec": "mpeg2video", "max_b_frames": 2},
    "vob h264": H264,
    "flv": H264,
    "asf": {"codec": "wmv2"},
    "asf h264": H264,
}


@pytest.fixture(scope="module")
def clip():
    """Six seconds, with a keyframe every 1.2."""
    return encoded(**H264)


@pytest.mark.parametrize("kind", KINDS)
def test_every_frame_is_found_alone_and_in_a_run(kind):
    with open_media(BytesIO(encoded(kind.split()[0], **KINDS[kind]))) as video:
        assert video.info.duration == pytest.approx(6)
        for code in reversed(range(60)):
            times = video.pick(1, code / RATE, (code + 1) / RATE)
            assert times == pytest.approx([code / RATE])
            assert codes_at(video, times) == [code]
        assert codes_at(video, video.pick(60)) == list(range(60))


def test_a_recording_that_starts_inside_a_group_starts_at_its_first_keyframe():
    late = remuxed(encoded("mpegts", **OPEN_H264), "mpegts", lambda packets: packets[5:])
    with open_media(BytesIO(late)) as video:
        assert video.info.duration == pytest.approx(4.8)
        assert codes_at(video, video.pick(48)) == list(range(12, 60))


def with_edits(mp4, edits):
    """Show only some (start, length) stretches, in frames, of an MP4 whose header comes last."""
    data = bytearray(mp4)
    at = data.rindex(b"elst") + 8
    (delay,) = struct.unpack_from(">i", data, at + 8)
    (clock,) = struct.unpack_from(">I", data, data.rindex(b"mdhd") + 16)
    (movie_clock,) = struct.unpack_from(">I", data, data.rindex(b"mvhd") + 16)
    entries = [(length * movie_clock // RATE, delay + start * clock // RATE, 1 << 16) for start, length in edits]
    data[at : at + 16] = struct.pack(">I", len(edits)) + b"".join(struct.pack(">3I", *e) for e in entries)
    for box in (b"elst", b"edts", b"trak", b"moov"):
        at = data.rindex(box) - 4
        struct.pack_into(">I", data, at, int.from_bytes(data[at : at + 4]) + 12 * (len(edits) - 1))
    return data


@pytest.mark.parametrize("edits", [[(14, 20)], [(3, 15), (31, 20)]])
@pytest.mark.parametrize("kind", ["mp4", "mp4 open groups", "mp4 hevc"])
def test_an_edit_list_is_followed(kind, edits):
    codes = [code for start, length in edits for code in range(start, start + length)]
    with open_media(BytesIO(with_edits(encoded(**KINDS[kind]), edits))) as video:
        assert video.info.duration == pytest.approx(len(codes) / RATE)
        times = video.pick(len(codes))
        assert codes_at(video, times) == codes
        assert [codes_at(video, [time])[0] for time in times] == codes


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "flv"])
def test_a_variable_rate_with_reordered_frames(format):
    codes = [*range(20), *range(20, 200, 15), *range(200, 220)]
    frames = [av.VideoFrame.from_ndarray(np.asarray(card(code))) for code in codes]
    for frame, code in zip(frames, codes, strict=True):
        frame.pts = code
    on_screen = [max(code for code in codes if code <= moment) for moment in range(220)]
    with open_media(BytesIO(encoded(format, frames=frames, **OPEN_H264))) as video:
        assert video.info.duration == pytest.approx(22)
        times = video.pick(220)
        assert times == pytest.approx([code / RATE for code in on_screen])
        assert codes_at(video, times) == on_screen


def test_a_window_is_clipped_and_repeats_frames(clip):
    with open_media(BytesIO(clip)) as video:
        times = video.pick(4, 5.8, 100)
        assert times == pytest.approx([5.8, 5.8, 5.9, 5.9])
        assert codes_at(video, times) == [58, 58, 59, 59]


@pytest.mark.parametrize(
    ("window", "expected"),
    [((0, None), [1.2, 4.8]), ((1.3, 3.0), [2.4, 2.4]), ((1.2, 2.4), [1.2, 1.2]), ((1.4, 2.2), [1.6, 2.0])],
)
def test_keyframes_stay_inside_the_window(clip, window, expected):
    with open_media(BytesIO(clip)) as video:
        assert video.pick(2, *window, sampling="keyframes") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("count", "window", "expected"),
    [
        (1, (0, None), [2.4]),
        (2, (0, None), [1.2, 4.8]),
        (6, (0, None), [0.5, 1.5, 2.4, 3.6, 4.5, 5.5]),  # 1.2 and 4.8 lie in the outer quarters of their parts.
        (1, (1.3, 2.3), [1.8]),
    ],
)
def test_auto_takes_a_keyframe_from_the_middle_half_of_a_part(clip, count, window, expected):
    with open_media(BytesIO(clip)) as video:
        times = video.pick(count, *window, sampling="auto")
        assert times == pytest.approx(expected)
        assert codes_at(video, times) == [round(time * RATE) for time in expected]


@pytest.mark.parametrize("kind", ["mp4 open groups", "mpegts hevc", "mov prores"])
def test_auto_repeats_no_frame_while_there_are_enough(kind):
    with open_media(BytesIO(encoded(kind.split()[0], **KINDS[kind]))) as video:
        for count in range(1, 61):
            times = video.pick(count, sampling="auto")
            assert times == sorted(set(times))


def test_auto_leaves_a_lasting_keyframe_to_the_part_that_shows_nothing_else():
    codes = [*range(13), 40]  # The keyframe, 12, stays on screen from 1.2 s to 4 s.
    frames = [av.VideoFrame.from_ndarray(np.asarray(card(code))) for code in codes]
    for frame, code in zip(frames, codes, strict=True):
        frame.pts = code
    with open_media(BytesIO(encoded(frames=frames, **H264))) as video:
        assert video.pick(1, 0, 2, sampling="auto") == pytest.approx([1.2])
        assert video.pick(2, 0, 4, sampling="auto") == pytest.approx([1.0, 1.2])


@pytest.mark.parametrize("window", [(6, None), (7.5, 9), (3, 3), (-1, 2)])
def test_an_empty_window_is_refused_with_the_numbers(clip, window):
    with open_media(BytesIO(clip)) as video, pytest.raises(JobError, match=f"{window[0]} s.*6 s") as refusal:
        video.pick(1, *window)
    assert refusal.value.code == "invalid_range"


@pytest.mark.parametrize("format", ["mp4", "mpegts"])
def test_reads_may_be_interleaved(format):
    with open_media(BytesIO(encoded(format, **H264))) as video:
        pairs = zip(video.read(video.pick(30, 0, 3)), video.read(video.pick(30, 3)), strict=True)
        assert [(code_of(a), code_of(b)) for a, b in pairs] == [(code, code + 30) for code in range(30)]


class CountingFile(BytesIO):
    bytes_read = 0

    def read(self, count=-1):
        data = super().read(count)
        self.bytes_read += len(data)
        return data


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_an_indexed_video_is_not_read_whole(format):
    padded = {"x264-params": "bitrate=2000:vbv-maxrate=2000:vbv-bufsize=400:filler=1"}
    file = CountingFile(encoded(format, frames=[card(code) for code in range(1000)], options=padded))
    with open_media(file) as video:
        assert codes_at(video, video.pick(2)) == [250, 750]
    assert file.bytes_read < len(file.getvalue()) / 8
    assert not file.closed


@pytest.mark.parametrize("kind", KINDS)
def test_scattered_frames_equal_those_of_a_full_decode(kind):
    data = encoded(kind.split()[0], **KINDS[kind])
    with open_media(BytesIO(data)) as video:
        every = [frame.tobytes() for frame in video.read(video.pick(60))]
        for count in (4, 13):
            times = video.pick(count)
            assert [frame.tobytes() for frame in video.read(times)] == [every[round(t * RATE)] for t in times]
