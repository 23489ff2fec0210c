"""The timeline of a container with no dependable index or clock, from one pass over its packets."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice, pairwise

import numpy as np

from framequeue.media.demuxer import Demuxer, Packet
from framequeue.media.refusals import truncated
from framequeue.media.timeline import Span, Timeline

# Joined recordings restart their clock, so only a byte offset names a place in these.
_BROADCAST_CONTAINERS = ("mpegts", "mpeg")
_CLOCK_JUMP_SECONDS = 10
_HIDDEN = -(2**62)  # the tick of a frame that an edit list leaves out


class ScannedTimeline(Timeline):
    """Packets are known by their number in the file, as their timestamps may differ after a seek."""

    def __init__(self, demuxer: Demuxer, first: int) -> None:
        """`first` is the tick of the first frame shown."""
        self._demuxer = demuxer
        self._by_bytes = demuxer.format in _BROADCAST_CONTAINERS
        self._shown, self._decoded, self._places, self._sizes = (array("q") for _ in range(4))
        self._keyframes = array("q")  # packet numbers
        self._all_timed = True
        self._scan()
        self._delay = demuxer.stream.codec_context.reorder_depth
        # FFmpeg makes up the times that AVI and ASF do not store, and cannot always reorder them.
        made_up = demuxer.format in ("avi", "asf") and all(a <= b for a, b in pairwise(self._shown))
        self.untimed = self._delay > 0 and (made_up or (demuxer.format == "mpeg" and not self._all_timed))
        self._ticks = self._decoded if self.untimed else self._shown
        self.first = self._ticks[0] if self.untimed else first
        ticks = np.unique(self._ticks)
        frames = array("q", ticks[ticks >= self.first].tobytes())
        starts = sorted(self._group_starts())
        keyframes, self._keyframes = (array("q", column) for column in zip(*starts, strict=True))
        self.end = frames[-1] + self._last_duration
        self._span = Span(frames, keyframes, keyframes[0], self.end)

    def _scan(self) -> None:
        longest_step = _CLOCK_JUMP_SECONDS * self._demuxer.ticks_per_second
        shift, end = 0, _HIDDEN
        for number, packet in enumerate(self._demuxer.from_start()):
            duration = packet.duration or self._demuxer.usual_frame_ticks
            if packet.dts is not None:
                decoded = packet.dts + shift
            else:
                decoded = self._decoded[-1] + duration if number else packet.pts or 0
            shown = decoded if packet.pts is None else packet.pts + shift
            is_steady = not number or 0 <= decoded - self._decoded[-1] <= longest_step
            if self._by_bytes and packet.is_keyframe and not is_steady:
                jump = end - shown
                shift, decoded, shown = shift + jump, decoded + jump, end
            if packet.is_discard:
                shown = _HIDDEN
            elif shown + duration > end:
                end, self._last_duration = shown + duration, duration
            self._record(packet, shown, decoded)
        if packet.is_corrupt:
            raise truncated()

    def _record(self, packet: Packet, shown: int, decoded: int) -> None:
        if packet.is_keyframe:
            self._keyframes.append(len(self._shown))
        self._all_timed &= packet.pts is not None
        self._shown.append(shown)
        self._decoded.append(decoded)
        self._sizes.append(packet.size)
        place = self._place_of(packet)
        if place is None:  # it starts inside another packet's chunk
            place = self._places[-1] if self._places else 0
        self._places.append(place)

    def _group_starts(self) -> Iterator[tuple[int, int]]:
        """Each keyframe's tick and number. A hidden one takes the tick of its group's first shown frame."""
        for number, following in pairwise(chain(self._keyframes, [len(self._ticks)])):
            if self._ticks[number] != _HIDDEN:
                yield self._ticks[number], number
            elif shown := [tick for tick in self._ticks[number:following] if tick != _HIDDEN]:
                yield min(shown), number

    def _place_of(self, packet: Packet) -> int | None:
        return packet.pos if self._by_bytes else packet.dts

    def span_at(self, tick: int) -> Span:
        return self._span

    def packets_from(self, keyframe: int) -> Iterator[Packet]:
        wanted = self._keyframes[bisect_left(self._span.keyframes, keyframe)]
        for number, packet in zip(range(wanted, len(self._ticks)), self._seek(wanted), strict=False):
            packet.pts = self._ticks[number]
            # A frame leaves the decoder with the dts of the packet that pushed it out, `_delay` packets on.
            packet.dts = self._ticks[max(0, number - self._delay)] if self.untimed else None
            yield packet

    def _seek(self, wanted: int) -> Iterator[Packet]:
        """Seek ever earlier, until a packet at or before the wanted one is recognised."""
        back = 1 if self._by_bytes else 0  # a byte seek may start with the tail of a packet
        while back <= wanted:
            packets = self._demuxer.from_near(self._places[wanted - back], in_bytes=self._by_bytes)
            for packet in packets:
                if (place := self._place_of(packet)) is None:
                    continue
                number = bisect_left(self._places, place)
                if number > wanted:
                    break
                if (self._places[number], self._sizes[number]) == (place, packet.size):
                    return islice(chain([packet], packets), wanted - number, None)
            back = back * 4 + 1
        return islice(self._demuxer.from_start(), wanted, None)
