"""Generated pictures and videos whose frames say which they are."""

from fractions import Fraction
from io import BytesIO
from tempfile import NamedTemporaryFile

import av
import numpy as np
import pytest
from PIL import Image

from framequeue.media import Picture, open_media
from framequeue.schema.errors import JobError

RATE = 10
B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
BT2020, PQ, HLG = 9, 16, 18
PATCHES = np.array([(200, 40, 40), (40, 180, 60), (40, 60, 200), (48, 48, 48), (190, 190, 190)])


def card(code=0, size=(160, 96)):
    """Colour patches above a ten-bit code and its inverse."""
    bits = np.array([[255 * int(bit)] * 3 for bit in f"{code % 1024:010b}"])
    cells = np.stack([PATCHES.repeat(2, axis=0), bits, 255 - bits]).astype(np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)


def texture(size):
    """Coarse colour, which shows a shift, under fine grain, which shows aliasing."""
    chance = np.random.default_rng(0)
    coarse = Image.fromarray(chance.integers(0, 200, (24, 24, 3), np.uint8)).resize(size)
    return Image.fromarray(np.asarray(coarse) // 5 * 4 + chance.integers(0, 40, (size[1], size[0], 1), np.uint8))


def linear(image):
    """An sRGB picture's light, from 0 to 1."""
    srgb = np.asarray(image) / 255
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def in_hdr(image, transfer):
    """An sRGB picture as a BT.2020 signal from 0 to 1, with white at 203 nits."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = (203 * linear(image) @ np.transpose(to_bt2020)).clip(1e-6)
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000)[..., np.newaxis] ** (-1 / 6)
    bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-6)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def _row(image, cells, height):
    y = int(image.height * height)
    return np.array([image.getpixel((int(image.width * (cell + 0.5) / cells), y)) for cell in range(cells)])


def patches_of(image):
    return _row(image, 5, 1 / 6)


def code_of(image):
    bits, inverse = (_row(image, 10, height)[:, 1] > 127 for height in (1 / 2, 5 / 6))
    assert (bits != inverse).all()
    return int("".join(str(int(bit)) for bit in bits), 2)


def difference(one, other):
    return np.abs(np.asarray(one, dtype=float) - np.asarray(other, dtype=float)).mean()


def saved(image, format, **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def read_picture(data, shown_at=None):
    with open_media(BytesIO(data)) as picture:
        return picture.read(shown_at)


def read_all(file):
    with open_media(file) as media:
        return [media.read()] if isinstance(media, Picture) else list(media.read(media.pick(3)))


def refusal_of(data):
    with pytest.raises(JobError) as refusal:
        read_all(BytesIO(data))
    return refusal.value


def codes_at(video, times):
    return [code_of(frame) for frame in video.read(times)]


def first_frame(data, shown_at=None):
    with open_media(BytesIO(data)) as video:
        return next(video.read([0.0], shown_at))


def encoded(format="mp4", codec="libx264", frames=None, *, muxing=None, prepare=None, options=None, **settings):
    """A video of `frames` (pictures or PyAV frames; sixty cards by default). `settings` go to the encoder."""
    frames = [card(code) for code in range(60)] if frames is None else frames
    size = {"width": frames[0].width, "height": frames[0].height}
    with NamedTemporaryFile() as file, av.open(file.name, "w", format, options=muxing) as container:
        stream = container.add_stream(codec, settings.pop("rate", RATE), options=options)
        for name, value in {**size, "pix_fmt": "yuv420p", "gop_size": 12, **settings}.items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        for number, frame in enumerate(frames):
            if isinstance(frame, Image.Image):
                frame = av.VideoFrame.from_ndarray(np.asarray(frame), "rgba" if frame.mode == "RGBA" else "rgb24")
            frame.pts, frame.time_base = frame.pts or number, 1 / Fraction(stream.codec_context.framerate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        container.close()
        return file.read()
