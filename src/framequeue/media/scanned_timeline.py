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


class ScannedTimeline(Timeline):
    """Packets are known by their number in the file, as their timestamps may differ after a seek."""

    def __init__(self, demuxer: Demuxer, opening: int, first: int) -> None:
        """`opening` is the tick of the first keyframe, and `first` that of the first frame shown."""
        self._demuxer = demuxer
        self._shown, self._decoded, self._offsets, self._sizes, self._keyframes = (
            array("q") for _ in range(5)
        )
        all_timed = self._scan()
        self._delay = demuxer.stream.codec_context.reorder_depth
        # FFmpeg makes up the times that AVI and ASF do not store, and cannot always reorder them.
        made_up = demuxer.format in ("avi", "asf") and all(a <= b for a, b in pairwise(self._shown))
        self.untimed = self._delay > 0 and (made_up or (demuxer.format == "mpeg" and not all_timed))
        self._ticks = self._decoded if self.untimed else self._shown
        self.first = self._ticks[0] + (0 if self.untimed else first - opening)
        ticks = np.unique(self._ticks)
        frames = array("q", ticks[ticks >= self.first].tobytes())
        self._keyframes = array("q", sorted(self._keyframes, key=self._ticks.__getitem__))
        keyframes = array("q", (self._ticks[number] for number in self._keyframes))
        self.end = frames[-1] + self._last_duration
        self._span = Span(frames, keyframes, keyframes[0], self.end)

    def _scan(self) -> bool:
        """Record every packet from the first keyframe on, and say whether each had a time."""
        demuxer = self._demuxer
        longest_step = _CLOCK_JUMP_SECONDS * demuxer.ticks_per_second
        all_timed, shift, end, packet = True, 0, None, None
        for packet in demuxer.from_start():
            duration = packet.duration or demuxer.usual_frame_ticks
            all_timed &= packet.pts is not None
            previous = self._decoded[-1] if self._decoded else None
            if packet.dts is not None:
                decoded = packet.dts + shift
            else:
                decoded = (packet.pts or 0) if previous is None else previous + duration
            shown = decoded if packet.pts is None else packet.pts + shift
            is_steady = previous is None or 0 <= decoded - previous <= longest_step
            if (
                demuxer.format in _BROADCAST_CONTAINERS
                and end is not None
                and packet.is_keyframe
                and not is_steady
            ):
                jump = end - shown
                shift, decoded, shown = shift + jump, decoded + jump, end
            if end is None or shown + duration > end:
                end, self._last_duration = shown + duration, duration
            if packet.is_keyframe:
                self._keyframes.append(len(self._shown))
            self._shown.append(shown)
            self._decoded.append(decoded)
            # A packet that starts inside another's chunk has no offset: it takes that one's.
            self._offsets.append(packet.pos or (self._offsets[-1] if self._offsets else 0))
            self._sizes.append(packet.size)
        if packet is not None and packet.is_corrupt:
            raise truncated()
        return all_timed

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
        in_bytes = self._demuxer.format in _BROADCAST_CONTAINERS
        places = self._offsets if in_bytes else self._decoded
        back = 1 if in_bytes else 0
        while back <= wanted:
            packets = self._demuxer.from_near(places[wanted - back], in_bytes=in_bytes)
            for packet in packets:
                place = packet.pos if in_bytes else packet.dts
                if place is None:
                    continue
                number = bisect_left(places, place)
                if number > wanted:
                    break
                if (places[number], self._sizes[number]) == (place, packet.size):
                    return islice(chain([packet], packets), wanted - number, None)
            back = back * 4 + 1
        return islice(self._demuxer.from_start(), wanted, None)
