"""Files that no encoder at hand writes, put together from their specifications."""

import struct
from io import BytesIO

import av
import numpy as np

from tests.media.making import RATE, card, encoded, linear, saved


def remuxed(data, format, change=lambda packets: packets, muxing=None):
    """The same video in another container, with `change` applied to the list of its packets."""
    file = BytesIO()
    with av.open(BytesIO(data)) as source, av.open(file, "w", format, options=muxing) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


def with_box(mp4, path, box):
    """Append a box to the last of a path of nested boxes, in an MP4 whose header comes last."""
    data = bytearray(mp4)
    starts = [data.rindex(kind) - 4 for kind in path]
    end = starts[-1] + int.from_bytes(data[starts[-1] : starts[-1] + 4])
    for start in starts:
        struct.pack_into(">I", data, start, int.from_bytes(data[start : start + 4]) + len(box))
    return bytes(data[:end] + box + data[end:])


def with_clean_aperture(mov, width, height, rightwards, downwards):
    aperture = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, rightwards, 1, downwards, 1)
    return with_box(mov, (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"), aperture)


def _element(id, *children):
    content = b"".join(bytes([x]) if isinstance(x, int) else x for x in children)
    return bytes.fromhex(id) + (1 << 56 | len(content)).to_bytes(8) + content


def cropped_webm(frames, left, top, right, bottom):
    """Every number must be under 256."""
    with av.open(BytesIO(encoded("webm", "libvpx", frames, gop_size=1, bit_rate=10**6))) as source:
        packets = [bytes(packet) for packet in source.demux() if packet.size]
    numbers = {"B0": frames[0].width, "BA": frames[0].height, "54CC": left, "54BB": top, "54DD": right, "54AA": bottom}
    video = _element("E0", *(_element(id, number) for id, number in numbers.items()))
    track = _element("AE", _element("D7", 1), _element("83", 1), _element("86", b"V_VP8"), video)
    blocks = (_element("A3", struct.pack(">BhB", 0x81, n * 1000 // RATE, 0x80), x) for n, x in enumerate(packets))
    info = _element("1549A966", _element("2AD7B1", (10**6).to_bytes(3)))
    segment = _element("18538067", info, _element("1654AE6B", track), _element("1F43B675", _element("E7", 0), *blocks))
    return _element("1A45DFA3", _element("4282", b"webm")) + segment


def dahua(frames):
    """A CCTV recorder's .dav: each H.264 frame between a header with its wall-clock time and a footer."""
    data = b""
    with av.open(BytesIO(encoded("h264", frames=frames, max_b_frames=0))) as source:
        for number, packet in enumerate(x for x in source.demux() if x.size):
            extension = bytes([0x80, 0, frames[0].width // 8, frames[0].height // 8, 0x81, 0, 2, RATE])
            length, date = 24 + len(extension) + packet.size + 8, 24 << 26 | 1 << 22 | 1 << 17 | number // RATE
            fields = (0xFD if packet.is_keyframe else 0xFC, number, length, date, number * 1000 // RATE, len(extension))
            data += struct.pack("<4sB3x3IHBx", b"DHAV", *fields) + extension + bytes(packet)
            data += struct.pack("<4sI", b"dhav", length)
    return data


def _bits(count, value):
    return f"{value:0{count}b}"


def _golomb(*values):
    return "".join(_bits(2 * (value + 1).bit_length() - 1, value + 1) for value in values)


def _bytes(bits):
    return int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))


def _unit(header, payload):
    escaped = bytearray()
    for byte in payload:
        escaped += b"\3" * (escaped.endswith(b"\0\0") and byte <= 3) + bytes([byte])
    return b"\0\0\0\1" + header + escaped


def field_coded(greys, group=10):
    """Bare H.264 of 16 x 32 pixels in which each field is a picture of its own, as a camcorder writes 1080i."""
    timing = "0000" + "1" + _bits(32, 1) + _bits(32, 2 * RATE) + "1" + "00" + "0" + "0"
    size = _golomb(0, 4, 2, 2) + "0" + _golomb(0, 0) + "0" + "0" + "1" + "0" + "1" + timing
    sequence = _unit(b"\x67", bytes([77, 0, 30]) + _bytes(size + "1"))
    picture = _unit(b"\x68", _bytes(_golomb(0, 0) + "00" + _golomb(0, 0, 0) + "000" + _golomb(0, 0, 0) + "000" + "1"))
    stream = b""
    for number, grey in enumerate(greys):
        for is_bottom in (0, 1):
            opens = not (number % group or is_bottom)
            header = _golomb(0, 7, 0) + _bits(8, number % group) + "1" + str(is_bottom)
            header += _golomb(number // group % 2) + "00" if opens else "0"
            samples = bytes([round(16 + grey * 219 / 255)] * 256 + [128] * 128)  # One macroblock, uncompressed.
            field = _unit(b"\x65" if opens else b"\x61", _bytes(header + _golomb(0, 25)) + samples + b"\x80")
            stream += (sequence + picture) * opens + field
    return stream


def h264_with_no_rate(count):
    """x264 always states a rate, so its sequence header is replaced by one that ends before that part."""
    options = {"preset": "ultrafast", "x264-params": "keyint=16:scenecut=0"}
    data = encoded("h264", frames=[card(code) for code in range(count)], options=options)
    size = _golomb(0, 0, 2, 1) + "0" + _golomb(9, 5) + "1" + "1" + "0" + "0"
    return data.replace(data[: data.index(b"\0\0\0\1", 4)], _unit(b"\x67", bytes([66, 192, 30]) + _bytes(size + "1")))


def dolby_vision(frames, profile):
    """Bare HEVC with, after each frame, the metadata of profile 5 or 8."""
    header = _bits(6, 2) + _bits(11, 18) + _bits(4, profile != 5) + "0000" + "1" + "0" + "00" + _golomb(23) + "01"
    header += str(int(profile == 5)) + _golomb(2, 2, 4) + "00000" + "1" + "10" + _golomb(0, 0, 0)
    identity = _golomb(0, 0) + "0" + _golomb(0) + _bits(23, 0) + _golomb(1) + _bits(23, 0)
    curves = 3 * (_golomb(0) + _bits(10, 0) + _bits(10, 1023)) + _golomb(0, 0) + 3 * identity
    colour = _golomb(0, 0, 0) + "0" * (9 * 16 + 96 + 9 * 16 + 80) + _bits(5, 12) + "0" * 40 + _golomb(0)
    metadata = _unit(b"\x7c\x01", b"\x19" + _bytes(header + curves + colour) + b"\1\1\1\1\x80")
    options = {"x265-params": "log-level=none:bframes=0"}
    with av.open(BytesIO(encoded("hevc", "libx265", frames, pix_fmt="yuv420p10le", options=options))) as source:
        return b"".join(bytes(packet) + metadata for packet in source.demux() if packet.size)


def photoshop(image, depth=8):
    """A flat document. As in Photoshop, transparent pixels are stored already blended with white."""
    planes = np.asarray(image, float).transpose(2, 0, 1)
    if image.mode == "RGBA":
        planes[:3] = 255 - (255 - planes[:3]) * planes[3] / 255
    header = struct.pack(">4sH6xH2I2H", b"8BPS", 1, len(planes), image.height, image.width, depth, 3)
    return header + bytes(14) + (planes * (2**depth - 1) / 255).round().astype(f">u{depth // 8}").tobytes()


def _directory(tags, start):
    """A TIFF directory that will stand at `start`. Each tag has a type and a list of values."""
    entries, overflow = b"", b""
    for tag, (kind, values) in sorted(tags.items()):
        packed = b"".join(struct.pack({1: "B", 2: "B", 3: "<H", 4: "<I", 10: "<q"}[kind], x) for x in values)
        if len(packed) > 4:
            packed, overflow = struct.pack("<I", start + 6 + 12 * len(tags) + len(overflow)), overflow + packed
        entries += struct.pack("<2HI4s", tag, kind, len(values), packed)
    return struct.pack("<H", len(tags)) + entries + bytes(4) + overflow


def camera_raw(photo, preview, orientation=1, tiled=False):
    """A DNG that starts with a JPEG preview, and has the sensor's mosaic in a directory below it."""
    light = linear(photo)
    rows, columns = np.indices(light.shape[:2])
    mosaic, jpeg = (
        (light[rows, columns, rows % 2 + columns % 2] * 65535).astype("<u2").tobytes(),
        saved(preview, "JPEG"),
    )

    def picture(image, start, data):
        sizes = {256: image.width, 257: image.height, 273: start, 278: image.height, 279: len(data)}
        return {tag: (4, [value]) for tag, value in sizes.items()}

    from_xyz = (32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570)  # The sensor sees sRGB's primaries.
    first = {254: (4, [1]), 258: (3, [8] * 3), 259: (3, [7]), 262: (3, [6]), 274: (3, [orientation]), 277: (3, [3])}
    first |= {271: (2, b"Maker\0"), 272: (2, b"Model\0"), 330: (4, [512]), 50706: (1, [1, 4, 0, 0]), 50778: (3, [21])}
    first |= {50721: (10, [10_000 << 32 | x % 2**32 for x in from_xyz]), 50728: (10, [1 << 32 | 1] * 3)}
    below = {254: (4, [0]), 258: (3, [16]), 259: (3, [1]), 262: (3, [32803]), 277: (3, [1]), 50717: (4, [65535])}
    below |= {33421: (3, [2, 2]), 33422: (1, [0, 1, 1, 2])}
    below |= picture(photo, 1024 + len(jpeg), mosaic)
    if tiled:
        below |= {322: below[256], 323: below.pop(278), 324: below.pop(273), 325: below.pop(279)}
    head = b"II*\0\x08\0\0\0" + _directory(first | picture(preview, 1024, jpeg), 8)
    head = head.ljust(512, b"\0") + _directory(below, 512)
    return head.ljust(1024, b"\0") + jpeg + mosaic


def linear_grey_profile():
    d50 = struct.pack(">3i", 63190, 65536, 54061)
    tags = struct.pack(">I4s2I4s2I", 2, b"wtpt", 156, 20, b"kTRC", 176, 12)
    tags += b"XYZ \0\0\0\0" + d50 + b"curv" + bytes(8)
    header = struct.pack(">I4xI12s12x4s28x12s48x", 128 + len(tags), 0x02100000, b"mntrGRAYXYZ ", b"acsp", d50)
    return header + tags
