"""Bad content is refused with its cause, and with no other exception."""

import errno
import random
import re
import struct
from io import BytesIO

import imagecodecs
import numpy as np
import pytest

from framequeue.schema.errors import JobError
from tests.media.making import card, encoded, read_all, refusal_of, saved, texture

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


OPEN_ENDED = ("mp4 fragmented", "webm live", "mpegts", "vob")


@pytest.mark.parametrize("share", [0.5, 0.9])
@pytest.mark.parametrize("kind", [kind for kind in [*PICTURES, *VIDEOS] if kind not in OPEN_ENDED])
def test_a_cut_file_is_truncated(kind, share):
    whole = sample(kind)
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


def twelve_bit_jpeg():
    return imagecodecs.jpeg8_encode(np.asarray(card(), np.uint16) * 16, bitspersample=12)


UNREAD = {
    **{name: lambda name=name: saved(card(), name) for name in ("EPS", "PDF", "ICO", "TGA", "PCX", "QOI", "DDS")},
    "12-bit JPEG": twelve_bit_jpeg,
    "float TIFF": lambda: imagecodecs.tiff_encode(np.ones((8, 8, 3), np.float32), photometric="rgb"),
    "WebP in TIFF": lambda: imagecodecs.tiff_encode(np.asarray(card()), photometric="rgb", compression="webp"),
    "a camera that LibRaw lacks": lambda: b"FUJIFILMCCD-RAW " + bytes(4000),
    "NUT": lambda: encoded("nut"),
    "encrypted MP4": lambda: encoded(
        muxing={"encryption_scheme": "cenc-aes-ctr", "encryption_key": "1" * 32, "encryption_kid": "2" * 32}
    ),
    "text": lambda: b"BMW service history\n" * 20,
    "noise": lambda: random.Random(0).randbytes(100_000),
}


@pytest.mark.parametrize("kind", UNREAD)
def test_a_format_that_is_not_read_is_not_called_damaged(kind):
    refusal = refusal_of(UNREAD[kind]())
    assert refusal.code == "unsupported_media"
    assert not re.search("damaged|truncated|corrupt", refusal.message)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "mp4", "mpegts"])
def test_a_failing_disk_is_not_blamed_on_the_content(format):
    class Failing(BytesIO):
        def read(self, count=-1):
            if count < 0 or count > 1024 or self.tell() > 1024:
                raise OSError(errno.EIO, "the disk failed")
            return super().read(count)

    with pytest.raises(OSError, match="the disk failed"):
        read_all(Failing(sample(format)))
