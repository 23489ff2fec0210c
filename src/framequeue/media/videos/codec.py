"""One FFmpeg decoder: runs of packets in, frames out."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Self, cast

import av
from av.codec.context import ThreadType
from av.video.codeccontext import VideoCodecContext

from framequeue.media.refusals import MAX_PIXELS
from framequeue.media.videos.demuxer import Packet

# What a decoder learns from the container. These codecs need no more.
_SETTINGS = (
    "extradata",
    "width",
    "height",
    "reorder_depth",
    "color_range",
    "color_primaries",
    "color_trc",
    "colorspace",
)
_COPYABLE = ("h264", "hevc", "vp8", "vp9", "libdav1d")
_SUDDEN = 2  # times the usual size


class Codec:
    def __init__(self, context: VideoCodecContext, keyframe: Packet, threads: int, *, rough: bool = False) -> None:
        """`keyframe` is the stream's first packet. A `rough` decoder leaves the edges of blocks unsmoothed."""
        context.thread_type, context.thread_count = ThreadType.AUTO, threads
        context.options = {"max_pixels": str(MAX_PIXELS)}
        if rough and context.name in ("h264", "hevc"):
            context.options["skip_loop_filter"] = "all"
        # Old x264 builds need workarounds, and name themselves only at the start, which a copy never sees.
        if context.name == "h264" and (build := re.search(rb"x264 - core (\d{1,4})", memoryview(keyframe))):
            context.options["x264_build"] = build[1].decode()
        self._context, self._keyframe = context, keyframe
        self.name = context.name
        self.can_be_copied = self.name in _COPYABLE
        self._can_skip = _can_skip_unreferenced(context)

    def copy(self, threads: int, name: str | None = None, *, rough: bool = False) -> Self:
        """Another decoder for the same stream, perhaps from another library."""
        context = cast(VideoCodecContext, av.CodecContext.create(name or self.name, "r"))
        for setting in _SETTINGS:
            setattr(context, setting, getattr(self._context, setting))
        return type(self)(context, self._keyframe, threads, rough=rough)

    def decode(self, packets: Iterable[Packet], only: Collection[int] | None = None) -> Iterator[av.VideoFrame]:
        """Frames in the order shown. Those not in `only` are skipped if nothing refers to them."""
        self._context.flush_buffers()
        for packet in packets:
            may_skip = self._can_skip and only is not None and packet.pts not in only
            self._context.skip_frame = "NONREF" if may_skip else "DEFAULT"
            yield from self._context.decode(packet)
        yield from self._context.decode(None)

    def scan(self, packets: Iterable[Packet], *, skim: bool) -> Iterator[av.VideoFrame]:
        """Frames in the order shown, past any damage. To `skim` is to skip the unreferenced ones in calm stretches."""
        self._context.flush_buffers()
        for packet, is_calm in _with_calm(packets):
            self._context.skip_frame = "NONREF" if skim and is_calm and self._can_skip else "DEFAULT"
            with suppress(av.InvalidDataError):
                yield from self._context.decode(packet)
        with suppress(av.InvalidDataError):
            yield from self._context.decode(None)


def _with_calm(packets: Iterable[Packet]) -> Iterator[tuple[Packet, bool]]:
    """A packet that is shown after all those before it tells, by its size, how much has changed in between."""
    latest, usual, is_calm = -math.inf, 0.0, False
    for packet in packets:
        if packet.pts is not None and packet.pts > latest:
            latest, is_calm = packet.pts, packet.size < _SUDDEN * usual and not packet.is_keyframe
            if not packet.is_keyframe:
                usual += (packet.size - usual) / 4
        yield packet, is_calm


def _can_skip_unreferenced(context: VideoCodecContext) -> bool:
    if context.name == "hevc":
        # With temporal layers, a higher layer may refer to a "non-reference" frame. hvcC counts the layers.
        config = context.extradata or b""
        return len(config) > 21 and config[0] == 1 and (config[21] >> 3) & 7 == 1
    return context.name in ("h264", "mpeg1video", "mpeg2video")
