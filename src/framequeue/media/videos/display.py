"""Turn a decoded frame into the picture that a player shows."""

import struct

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image

from framequeue.media.colour import ColourTags, to_srgb
from framequeue.media.geometry import Size, least_stored_size, reduced, turned
from framequeue.media.refusals import check_pixels, unsupported

# By whether the display matrix swaps the axes, then whether it reverses the stored x and y.
_TURNS = {
    (False, True, False): Image.Transpose.FLIP_LEFT_RIGHT,
    (False, False, True): Image.Transpose.FLIP_TOP_BOTTOM,
    (False, True, True): Image.Transpose.ROTATE_180,
    (True, False, False): Image.Transpose.TRANSPOSE,
    (True, True, False): Image.Transpose.ROTATE_90,
    (True, False, True): Image.Transpose.ROTATE_270,
    (True, True, True): Image.Transpose.TRANSVERSE,
}
# The H.273 matrix codes that swscale converts as tagged. It refuses the rest, reserved values among them.
_KNOWN_MATRICES = (0, 1, 4, 5, 6, 7, 9)
_BT2020_CONSTANT_LUMINANCE, _IPT = 10, 15
_ACCURATE = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_SAMPLES_A_SIDE = 5  # of each pixel of a miniature


class Display:
    """The first frame sets the size and orientation of them all."""

    def __init__(self, first_frame: av.VideoFrame, stream: VideoStream) -> None:
        if _needs_dolby_vision(first_frame):
            raise unsupported("Dolby Vision profile 5 is not supported; export the video as HDR10, HLG or SDR")
        self._turn = _upright_turn(first_frame)
        stretch = float(stream.sample_aspect_ratio or 1)
        self._stored_size = (max(1, round(first_frame.width * stretch)), first_frame.height)
        check_pixels(*self._stored_size)
        left, top, right, bottom = _shown_part(first_frame, stream)
        width = max(1, round((right - left) * stretch))
        left = min(round(left * stretch), self._stored_size[0] - width)
        self._box = (left, top, left + width, bottom)
        self._reformatter, self._grid_reformatter = VideoReformatter(), VideoReformatter()
        self.size = turned((width, bottom - top), self._turn)

    def show(self, frame: av.VideoFrame, shown_at: Size | None) -> Image.Image:
        components = frame.format.components
        # Plain 8-bit video takes FFmpeg's default conversion: ten times as fast, and what other readers give.
        is_plain = components[0].bits <= 8 and (frame.width, frame.height) == self._stored_size
        plane = self._reformatter.reformat(
            frame,
            *self._stored_size,
            "rgba",
            src_colorspace=_substitute_matrix(frame),
            interpolation=None if is_plain else Interpolation.BILINEAR | _ACCURATE,
            threads=1,
        ).planes[0]
        mode, layout = ("RGBA", "RGBA") if any(part.is_alpha for part in components) else ("RGB", "RGBX")
        rows = (layout, abs(plane.line_size), -1 if plane.line_size < 0 else 1)
        image = Image.frombytes(mode, self._stored_size, memoryview(plane), "raw", *rows)
        if self._box != (0, 0, *image.size):
            image = image.crop(self._box)
        if shown_at:
            image = reduced(image, least_stored_size(shown_at, self._turn))
        image = to_srgb(image, tags=ColourTags(frame.color_primaries, frame.color_trc))
        return image if self._turn is None else image.transpose(self._turn)

    def miniature(self, frame: av.VideoFrame, size: Size) -> NDArray[np.uint8]:
        """Only for comparing frames: RGB, but not cropped, turned or true in colour."""
        # Averaging every pixel would take a third as long as decoding, so a grid of them is picked first.
        width, height = min(frame.width, size[0] * _SAMPLES_A_SIDE), min(frame.height, size[1] * _SAMPLES_A_SIDE)
        grid = self._grid_reformatter.reformat(
            frame, width, height, "yuv420p", _substitute_matrix(frame), interpolation=Interpolation.POINT, threads=1
        )
        averaged = Interpolation.AREA | _ACCURATE
        small = self._reformatter.reformat(grid, *size, "rgb24", Colorspace.ITU601, interpolation=averaged, threads=1)
        return np.asarray(small.to_ndarray(), np.uint8)


def _shown_part(frame: av.VideoFrame, stream: VideoStream) -> tuple[int, int, int, int]:
    """Left, top, right and bottom, after the container's crop: an MP4's clean aperture, or Matroska's PixelCrop."""
    top, bottom, left, right = struct.unpack(
        "<4I", stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
    )
    if left + right >= frame.width or top + bottom >= frame.height:
        return 0, 0, frame.width, frame.height
    return left, top, frame.width - right, frame.height - bottom


def _needs_dolby_vision(frame: av.VideoFrame) -> bool:
    """Profile 5 stores colours that only its metadata can restore. The other profiles also play as HDR10 or HLG."""
    if (metadata := frame.side_data.get("DOVI_METADATA")) is None:
        return frame.colorspace == _IPT
    (header,) = struct.unpack_from("N", data := bytes(metadata))  # FFmpeg's AVDOVIMetadata and AVDOVIRpuDataHeader
    rpu_profile, is_full_range = data[header + 4], data[header + 10]
    return rpu_profile == 0 and bool(is_full_range)


def _substitute_matrix(frame: av.VideoFrame) -> Colorspace | None:
    if frame.colorspace == _BT2020_CONSTANT_LUMINANCE:
        return Colorspace.BT2020
    return None if frame.colorspace in _KNOWN_MATRICES else Colorspace.ITU601


def _upright_turn(frame: av.VideoFrame) -> Image.Transpose | None:
    """`frame.rotation` cannot tell a mirrored video from an upside-down one; the matrix can."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return _TURNS.get((True, b < 0, c < 0) if abs(b) > abs(a) else (False, a < 0, d < 0))
