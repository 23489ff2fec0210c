"""Decode chosen frames, and as little else as the codec allows."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import cast

import av
from av.video.codeccontext import VideoCodecContext

from framequeue.media.demuxer import Demuxer, Packet
from framequeue.media.indexed_timeline import IndexedTimeline, has_dependable_index
from framequeue.media.refusals import MAX_PIXELS, corrupt
from framequeue.media.scanned_timeline import ScannedTimeline
from framequeue.media.timeline import Timeline

# FFmpeg's own VP8 and VP9 decoders drop the alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class Decoder:
    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer = demuxer
        self._codec = _configured(demuxer.stream.codec_context)
        # Only a decoded frame tells the rotation, and which frame is really the first.
        opening, self.first_frame = self._decode_first()
        tags = {name.lower(): value for name, value in demuxer.stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and _ALPHA_DECODERS.get(self._codec.name) in av.codecs_available:
            with_alpha = av.CodecContext.create(_ALPHA_DECODERS[self._codec.name], "r")
            self._codec = _configured(cast(VideoCodecContext, with_alpha))
        first = opening if self.first_frame.pts is None else self.first_frame.pts
        self.timeline: Timeline = (
            IndexedTimeline(demuxer, opening, first)
            if has_dependable_index(demuxer)
            else ScannedTimeline(demuxer, first)
        )
        # Interlaced H.264 may spread a frame over two packets.
        has_fields = self._codec.name == "h264" and self.first_frame.interlaced_frame
        self._packets_are_frames = not (self.timeline.untimed or has_fields)
        self._can_skip = _can_skip_unreferenced(self._codec)

    def frames_at(self, ticks: Iterable[int]) -> Iterator[av.VideoFrame]:
        """The frame for each of some distinct, ascending ticks of the timeline."""
        groups = [(keyframe, deque(group)) for keyframe, group in groupby(ticks, self.timeline.keyframe_for)]
        for keyframe, wanted in groups:
            while wanted:
                for frame in self._group(keyframe, wanted):
                    moves = self._demuxer.moves
                    yield frame
                    if self._demuxer.moves != moves:  # the caller picked or read other frames meanwhile
                        break

    def _decode_first(self) -> tuple[int, av.VideoFrame]:
        opening = shown = None
        for packet in self._demuxer.from_start():
            tick = packet.pts or 0
            opening = tick if opening is None else opening
            if shown is not None and tick > shown:
                break
            if frames := self._codec.decode(packet):
                return opening, frames[0]
            if shown is None and not packet.is_discard:
                shown = tick
        frames = self._codec.decode(None)
        if opening is None or not frames:
            raise corrupt("it holds no whole video frame")
        return opening, frames[0]

    def _group(self, keyframe: int, wanted: deque[int]) -> Iterator[av.VideoFrame]:
        """Take ticks from `wanted` as their frames are found, trying the cheapest way first."""
        if self._packets_are_frames:
            with suppress(av.InvalidDataError):
                packets = self._needed(self.timeline.packets_from(keyframe), set(wanted))
                yield from _exact_frames(self._decode(packets), wanted)
        if wanted:
            with suppress(av.InvalidDataError):
                yield from _frames_on_screen(self._decode(self.timeline.packets_from(keyframe)), wanted)
        if wanted:  # these frames lean on the group before
            earlier = self.timeline.keyframe_for(keyframe - 1)
            yield from _frames_on_screen(self._decode(self.timeline.packets_from(earlier)), wanted)
        if wanted:
            raise corrupt("some of its frames are missing")

    def _needed(self, packets: Iterator[Packet], unsent: set[int]) -> Iterator[Packet]:
        """Stop at the last wanted packet, and have the decoder pass over frames that no other refers to."""
        for packet in packets:
            is_wanted = packet.pts in unsent and not packet.is_discard
            if self._can_skip:
                self._codec.skip_frame = "DEFAULT" if is_wanted else "NONREF"
            yield packet
            if is_wanted:
                unsent -= {packet.pts}
            if not unsent:
                return

    def _decode(self, packets: Iterator[Packet]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Frames with their ticks, in the order shown."""
        timeline = self.timeline
        self._codec.flush_buffers()
        self._codec.skip_frame = "DEFAULT"
        for packet in packets:
            for frame in self._codec.decode(packet):
                if (tick := frame.dts if timeline.untimed else frame.pts) is not None:
                    yield tick, frame
        held = self._codec.decode(None)
        if timeline.untimed:  # no packet pushed these out, but they can only be the video's last
            yield from zip(timeline.span_at(timeline.end).frames[-len(held) :], held, strict=False)
        else:
            yield from ((frame.pts, frame) for frame in held if frame.pts is not None)


def _exact_frames(
    decoded: Iterator[tuple[int, av.VideoFrame]], wanted: deque[int]
) -> Iterator[av.VideoFrame]:
    for tick, frame in decoded:
        if tick == wanted[0]:
            wanted.popleft()
            yield frame
        if not wanted or tick > wanted[0]:
            return


def _frames_on_screen(
    decoded: Iterator[tuple[int, av.VideoFrame]], wanted: deque[int]
) -> Iterator[av.VideoFrame]:
    """Where a packet gives no frame of its own, the frame before it stays on screen."""
    previous = None
    for tick, frame in decoded:
        while wanted and wanted[0] <= tick:
            if (on_screen := frame if wanted[0] == tick else previous) is None:
                return
            wanted.popleft()
            yield on_screen
        if not wanted:
            return
        previous = frame
    while wanted and previous is not None:
        wanted.popleft()
        yield previous


def _configured(codec: VideoCodecContext) -> VideoCodecContext:
    codec.thread_type = av.codec.context.ThreadType.AUTO
    codec.options = {"max_pixels": str(MAX_PIXELS)}
    return codec


def _can_skip_unreferenced(codec: VideoCodecContext) -> bool:
    if codec.name == "hevc":
        # With temporal layers, a higher layer may refer to a "non-reference" frame. hvcC counts the layers.
        config = codec.extradata or b""
        return len(config) > 21 and config[0] == 1 and (config[21] >> 3) & 7 == 1
    return codec.name in ("h264", "mpeg1video", "mpeg2video")
