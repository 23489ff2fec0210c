"""Bad content is refused with its cause, and with no other exception."""

import errno
import random
import struct
from io import BytesIO

import pytest

from framequeue.jobs.errors import JobError
from framequeue.media import Picture, open_media
from tests.media.making import card, encoded, saved, texture

PICTURES = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"]
VIDEOS = {
    "mp4": {},
    "mp4 fast start": {"muxing": {"movflags": "faststart"}},
    "mp4 fragmented": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "matroska": {},
    "webm live": {"codec": "libvpx", "muxing": {"live": "1"}},
    "avi": {"codec": "mpeg4"},
    "mpegts": {},
    "vob": {"codec": "mpeg2video"},
    "flv": {},
    "asf": {"codec": "wmv2"},
}


def sample(kind):
    return saved(texture((160, 96)), kind) if kind in PICTURES else encoded(kind.split()[0], **VIDEOS[kind])


@pytest.fixture(scope="module", params=[*PICTURES, *VIDEOS])
def whole(request):
    return sample(request.param)


def read_all(file):
    with open_media(file) as media:
        return [media.read()] if isinstance(media, Picture) else list(media.read(media.pick(3)))


def refusal_of(data):
    with pytest.raises(JobError) as refusal:
        read_all(BytesIO(data))
    return refusal.value


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_cut_file_is_truncated(whole, share):
    assert read_all(BytesIO(whole))
    refusal = refusal_of(whole[: int(len(whole) * share) | 5])
    assert refusal.code == "truncated"
    assert "truncated" in refusal.message


@pytest.mark.filterwarnings("ignore")
def test_damage_gives_pictures_or_a_refusal(whole):
    chance = random.Random(0)
    for _ in range(20):
        data = bytearray(whole)
        for _ in range(5):
            data[chance.randrange(chance.choice([200, len(data)]))] = chance.randrange(256)
        try:
            assert all(image.mode == "RGB" for image in read_all(BytesIO(data)))
        except JobError as refusal:
            assert refusal.message


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi", "mpegts"])
def test_bytes_after_the_end_are_not_truncation(format):
    assert len(read_all(BytesIO(encoded(format) + b"a trailer that some camera appended"))) == 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 60_000])
@pytest.mark.parametrize(
    ("format", "marker", "gap", "layout"), [("JPEG", b"\xff\xc0", 5, ">2H"), ("BMP", b"BM", 18, "<2i")]
)
def test_too_many_pixels_are_refused_from_the_header(side, format, marker, gap, layout):
    data = bytearray(saved(card(), format))
    struct.pack_into(layout, data, data.index(marker) + gap, side, side)
    assert refusal_of(data).code == "too_large"


@pytest.mark.parametrize(
    "script",
    ["ffconcat version 1.0\nfile clip.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\nclip.ts\n#EXT-X-ENDLIST\n"],
)
def test_a_playlist_opens_nothing(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.ts").write_bytes(encoded("mpegts"))
    (tmp_path / "list.m3u8").write_text(script)
    with (tmp_path / "list.m3u8").open("rb") as file, pytest.raises(JobError) as refusal:
        read_all(file)
    assert refusal.value.code == "unsupported_media"


def test_postscript_is_not_a_picture():
    assert refusal_of(saved(card(), "EPS")).code == "unsupported_media"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "mp4", "mpegts"])
def test_a_failing_disk_is_not_blamed_on_the_content(format):
    class Failing(BytesIO):
        def read(self, count=-1):
            if count < 0 or count > 1024 or self.tell() > 1024:
                raise OSError(errno.EIO, "the disk failed")
            return super().read(count)

    with pytest.raises(OSError, match="the disk failed"):
        read_all(Failing(sample(format)))
