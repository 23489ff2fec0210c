"""Very large inputs that are quick to make, and small files that declare huge pictures."""

import struct
import zlib
from fractions import Fraction
from io import BytesIO

import av
from PIL import Image

from tests.media.making import card, encoded, saved
from tests.support.inputs import BLUE, GREEN, RED

QUARTERS = [RED, GREEN, BLUE, [255, 255, 255]]
SIDE = 30_000


def long_video(minutes, rate, size=(64, 48)):
    """An MP4 whose quarters have the colours of `QUARTERS`, from a few seconds of each, repeated."""
    with av.open(file := BytesIO(), "w", "mp4") as video:
        stream, number = None, 0
        for colour in QUARTERS:
            frames = [Image.new("RGB", size, tuple(colour))] * 5 * rate
            with av.open(BytesIO(encoded(frames=frames, rate=rate, gop_size=5 * rate, options={"bf": "0"}))) as clip:
                stream = stream or video.add_stream_from_template(clip.streams.video[0])
                packets = [(bytes(x), x.is_keyframe) for x in clip.demux() if x.size]
            for data, is_keyframe in packets * (3 * minutes):
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, rate), is_keyframe
                packet.pts, packet.dts, packet.duration = number, number, 1
                video.mux(packet)
                number += 1
    return file.getvalue()


def _black_png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">2I5B", width, height, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((1 + (width + 7) // 8) * height), 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def _tiled_tiff(side, tile_side):
    tile = zlib.compress(bytes(1000))
    tags = {256: side, 257: side, 258: 8, 259: 8, 262: 1, 322: tile_side, 323: tile_side, 324: 8, 325: len(tile)}
    table = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(tile)) + tile + struct.pack("<H", len(tags)) + table + bytes(4)


def _declaring(data, marker, gap, layout, *values):
    struct.pack_into(layout, data := bytearray(data), data.index(marker) + gap, *values)
    return bytes(data)


def _endless_mov(frames):
    data = encoded("mov", "rawvideo", [card(0, (16, 16))] * 3, pix_fmt="rgb24")
    for table, gap in ((b"stsz", 12), (b"stts", 12), (b"stsc", 16)):
        data = _declaring(data, table, gap, ">I", frames)
    return data


def _animated_webp():
    return saved(card(), "WEBP", save_all=True, append_images=[card(1)])


PIXELS = "300,000,000 pixels"
# Each with the limit that its refusal must name.
BOMBS = {
    "PNG": (lambda: _black_png(18_000, 18_000), PIXELS),
    "tall PNG": (lambda: _black_png(1, 20_000_000), "250,000 a side"),
    "wide PNG": (lambda: _black_png(200_000_000, 1), "250,000 a side"),
    "JPEG": (lambda: _declaring(saved(card(), "JPEG"), b"\xff\xc0", 5, ">2H", SIDE, SIDE), PIXELS),
    "JPEG 2000": (
        lambda: _declaring(saved(card(), "JPEG2000", no_jp2=True), b"\xff\x51", 6, ">2I", SIDE, SIDE),
        PIXELS,
    ),
    "GIF": (lambda: _declaring(saved(card(), "GIF"), b"GIF8", 6, "<2H", SIDE, SIDE), PIXELS),
    "WebP": (lambda: _declaring(_animated_webp(), b"VP8X", 12, "<HxHx", SIDE, SIDE), PIXELS),
    "HEIC": (lambda: _declaring(saved(card(), "HEIF"), b"ispe", 8, ">2I", SIDE, SIDE), PIXELS),
    "AVIF": (lambda: _declaring(saved(card(), "AVIF"), b"ispe", 8, ">2I", SIDE, SIDE), PIXELS),
    "PNM": (lambda: b"P6 30000 30000 255 " + bytes(99), PIXELS),
    "TIFF": (lambda: _tiled_tiff(SIDE, 256), PIXELS),
    "TIFF tile": (lambda: _tiled_tiff(16, 40_000), PIXELS),
    "MOV frames": (lambda: _endless_mov(50_000_000), "20,000,000"),
}
