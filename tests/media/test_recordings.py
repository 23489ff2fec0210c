"""What broadcasts, cameras and recorders leave: jumping clocks, fields, late starts and abrupt ends."""

from io import BytesIO

import av
import numpy as np
import pytest

from framequeue.media import open_media
from tests.media.handmade import dahua, field_coded, h264_with_no_rate, remuxed
from tests.media.making import B_FRAMES, RATE, card, codes_at, encoded, refusal_of

H264 = {"options": {"x264-params": B_FRAMES}}
HEVC = {"codec": "libx265", "options": {"x265-params": f"{B_FRAMES}:log-level=none"}}
CODECS = {"h264": H264, "hevc": HEVC, "plain": {"max_b_frames": 0}, "mpeg2": {"codec": "mpeg2video", "max_b_frames": 2}}
HOUR = 3600 * 90_000


def assert_plays(data, codes):
    with open_media(BytesIO(data)) as video:
        assert video.info.duration == pytest.approx(len(codes) / RATE)
        times = video.pick(len(codes))
        assert codes_at(video, times) == list(codes)
        assert [codes_at(video, [time])[0] for time in times[::-3]] == list(codes)[::-3]


def capture(codes, clock=0, muxing=None, **settings):
    def move(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts + clock, packet.dts + clock
        return packets

    return remuxed(encoded("mpegts", frames=[card(code) for code in codes], **settings), "mpegts", move, muxing)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("at", [12, 17, 30])
def test_a_clock_that_jumps_between_two_frames(codec, at):
    def jump(packets):
        moment = sorted(packet.pts for packet in packets)[at]
        for packet in packets:
            packet.pts, packet.dts = (tick + HOUR * (tick >= moment) for tick in (packet.pts, packet.dts))
        return packets

    assert_plays(remuxed(encoded("mpegts", **CODECS[codec]), "mpegts", jump), range(60))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("at", "jump"), [(13, HOUR), (18, HOUR), (31, -HOUR), (19, -90_000)])
def test_a_clock_that_jumps_between_two_packets(codec, at, jump):
    before, after = (capture(range(60), clock, **CODECS[codec]) for clock in (2 * HOUR, 2 * HOUR + jump))
    with av.open(BytesIO(before)) as container:
        offset = list(container.demux())[at].pos
    assert_plays(before[:offset] + after[offset:], range(60))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("clocks", [(0, 0), (0, HOUR), (HOUR, 0), (90_000, 0), (2**33 - 270_000, HOUR)])
def test_joined_captures_play_one_after_the_other(codec, clocks):
    parts = (
        capture(range(start, start + 30), clock, **CODECS[codec]) for start, clock in zip((0, 30), clocks, strict=True)
    )
    assert_plays(b"".join(parts), range(60))


def test_joined_captures_that_number_their_streams_differently():
    first, second = capture(range(30), max_b_frames=0), capture(range(30, 60), muxing={"mpegts_start_pid": "512"})
    assert_plays(first + second, [*range(29), *range(30, 60)])  # FFmpeg holds back the frame before the join.


@pytest.mark.parametrize("format", ["h264", "mpegts", "mp4", "matroska"])
def test_fields_in_packets_of_their_own(format):
    def timed(packets):
        assert len(packets) == 60
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * packet.duration
        return packets

    greys = list(range(0, 240, 8))
    with open_media(BytesIO(remuxed(field_coded(greys), format, timed))) as video:
        assert (video.info.width, video.info.height, video.info.duration) == (16, 32, pytest.approx(3))
        for count in (30, 6):
            frames = [np.asarray(frame) for frame in video.read(video.pick(count))]
            assert [x.mean() for x in frames] == pytest.approx(greys[15 // count :: 30 // count], abs=2)
            assert max(np.ptp(x) for x in frames) <= 2  # Both fields are there.


@pytest.mark.parametrize("format", ["mpegts", "h264", "matroska", "mp4"])
@pytest.mark.parametrize("missed", [0, 17])
def test_intra_refresh_starts_at_the_first_whole_picture(format, missed):
    whole = encoded("mpegts", options={"x264-params": "intra-refresh=1:keyint=12:bframes=0:scenecut=0"})
    data = remuxed(whole, "mpegts", lambda packets: packets[missed:])
    with av.open(BytesIO(data)) as container:
        count = sum(1 for _ in container.decode(video=0))
    assert 24 <= count <= 60 - missed
    assert_plays(remuxed(data, format), range(60 - count, 60))


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("h264", H264),
        ("h264", {"options": {"x264-params": f"{B_FRAMES}:open-gop=1"}}),
        ("h264", {"options": {"x264-params": "bframes=5:b-pyramid=normal:keyint=25"}}),
        ("h264", {"max_b_frames": 0}),
        ("hevc", HEVC),
        ("hevc", {"codec": "libx265", "options": {"x265-params": "no-open-gop=1:log-level=none"}}),
        ("hevc", {"codec": "libx265", "options": {"x265-params": "bframes=0:log-level=none"}}),
        ("m4v", {"codec": "mpeg4"}),
        ("mpeg2video", CODECS["mpeg2"]),
        ("ivf", {"codec": "libvpx"}),
    ],
)
def test_a_stream_with_no_container(format, settings):
    assert_plays(encoded(format, **settings), range(60))


@pytest.mark.parametrize(
    ("format", "codec", "pixels", "size", "shown"),
    [
        ("mjpeg", "mjpeg", "yuvj420p", (160, 96), (160, 96)),
        ("mpjpeg", "mjpeg", "yuvj420p", (160, 96), (160, 96)),
        ("dv", "dvvideo", "yuv420p", (720, 576), (768, 576)),
    ],
)
def test_a_stream_of_whole_pictures_plays_at_25_a_second(format, codec, pixels, size, shown):
    data = encoded(format, codec, [card(code, size) for code in range(10)], pix_fmt=pixels, rate=25)
    with open_media(BytesIO(data)) as video:
        assert (video.info.width, video.info.height, video.info.duration) == (*shown, pytest.approx(0.4))
        assert codes_at(video, video.pick(5)) == [1, 3, 5, 7, 9]


def test_a_bare_stream_that_states_no_rate_keeps_time_to_its_end():
    with open_media(BytesIO(h264_with_no_rate(250))) as video:
        assert video.info.duration == pytest.approx(10)
        assert codes_at(video, video.pick(5)) == [25, 75, 125, 175, 225]


def test_a_cctv_recording():
    assert_plays(dahua([card(code) for code in range(60)]), range(60))


OPEN_ENDED = {
    "webm": {"codec": "libvpx", "muxing": {"live": "1"}},
    "matroska": {"max_b_frames": 0, "muxing": {"live": "1"}},
    "mpegts": {"max_b_frames": 0},
    "vob": {"codec": "mpeg2video", "muxing": {"packetsize": "256"}},
    "flv": {"max_b_frames": 0, "muxing": {"flvflags": "no_duration_filesize"}},
    "mp4": {"max_b_frames": 0, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "h264": {"max_b_frames": 0},
}


@pytest.mark.parametrize("format", OPEN_ENDED)
def test_an_open_ended_recording_is_read_up_to_where_it_stops(format):
    data = encoded(format, **OPEN_ENDED[format])
    counts = []
    for size in range(len(data) // 2 | 1, len(data), len(data) // 40 * 2):
        with open_media(BytesIO(data[:size])) as video:
            counts.append(count := round(video.info.duration * RATE))
            sure = count - (format == "h264")  # Nothing in a bare stream says that its last frame is whole.
            assert codes_at(video, video.pick(count)[:sure]) == list(range(sure))
    assert counts == sorted(counts) and 15 < counts[0] < 35 and counts[-1] > 50


def test_a_recording_that_falls_short_of_its_own_header_is_refused():
    finished = encoded("matroska")
    at = finished.index(b"\x18\x53\x80\x67") + 4
    left_open = finished[:at] + b"\x01" + b"\xff" * 7 + finished[at + 8 :]
    indexed = encoded(muxing={"movflags": "frag_keyframe+dash+global_sidx"})
    for data in (left_open, indexed):
        assert refusal_of(data[: len(data) * 2 // 3]).code == "truncated"
    with open_media(BytesIO(left_open[: left_open.rindex(b"\x1c\x53\xbb\x6b") - 3])) as video:
        assert video.info.duration > 5.7
