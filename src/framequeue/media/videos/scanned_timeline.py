"""The timeline of a container with no dependable index or clock, from one pass over its packets."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise

import numpy as np

from framequeue.media.refusals import truncated
from framequeue.media.videos.clock_jumps import without_jumps
from framequeue.media.videos.demuxer import BARE_STREAMS, Demuxer, Packet
from framequeue.media.videos.timeline import KnownTimeline, Span

# Their clocks may jump or start again, so only a byte offset names a place in these.
_BROADCAST_CONTAINERS = ("mpegts", "mpeg", "dhav")
_CLOCK_JUMP_SECONDS = 10
_MOST_SECONDS_SHORT = 0.5  # of what its header promises, for a recording to count as whole: its sound may run on
_HIDDEN = -(2**62)  # the tick of a frame that an edit list leaves out


class ScannedTimeline(KnownTimeline):
    """Packets are known by their number in the file, as their timestamps may differ after a seek."""

    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer = demuxer
        self._by_bytes = demuxer.format in _BROADCAST_CONTAINERS + BARE_STREAMS
        self._shown, self._decoded, self._durations, self._places, self._sizes = (array("q") for _ in range(5))
        self._keyframes = array("q")  # packet numbers
        self._all_timed = True
        self._scan()
        self._delay = demuxer.stream.codec_context.reorder_depth
        # FFmpeg makes up the times that AVI and ASF do not store, and cannot always reorder them.
        made_up = demuxer.format in ("avi", "asf", "dhav") and all(a <= b for a, b in pairwise(self._shown))
        # The packets then say when to decode a frame, but not when to show it.
        self.untimed = self._delay > 0 and (
            made_up or (demuxer.format in ("mpeg", *BARE_STREAMS) and not self._all_timed)
        )
        self._ticks = self._decoded if self.untimed else self._shown
        if demuxer.format in _BROADCAST_CONTAINERS:
            given, decoded, durations = map(np.asarray, (self._ticks, self._decoded, self._durations))
            longest_step = _CLOCK_JUMP_SECONDS * demuxer.ticks_per_second
            steady = without_jumps(given, decoded, durations, np.asarray(self._keyframes), longest_step)
            self._ticks = array("q", steady.tobytes())
        ticks = np.asarray(self._ticks)
        frames = array("q", np.unique(ticks[ticks != _HIDDEN]).tobytes())
        keyframes, self._keyframes = (array("q", column) for column in zip(*sorted(self._group_starts()), strict=True))
        super().__init__(Span(frames, keyframes, keyframes[0], frames[-1] + self._durations[ticks.argmax()]))
        if self.end / demuxer.ticks_per_second < demuxer.ending.promised_seconds - _MOST_SECONDS_SHORT:
            raise truncated()

    def start_at(self, first: int) -> None:
        """Leave out the frames before the first one that the decoder gives."""
        self._span = replace(self._span, frames=self._span.frames[bisect_left(self._span.frames, first) :])
        self.first = first

    def _scan(self) -> None:
        for number, packet in enumerate(self._whole_packets()):
            # FFmpeg gives one tick where it does not know, as for CCTV recordings and bare streams with no rate.
            duration = packet.duration if packet.duration and packet.duration > 1 else self._demuxer.usual_frame_ticks
            if packet.dts is not None:
                decoded = packet.dts
            else:
                decoded = self._decoded[-1] + self._durations[-1] if number else packet.pts or 0
            self._durations.append(duration)
            self._record(
                packet, _HIDDEN if packet.is_discard else decoded if packet.pts is None else packet.pts, decoded
            )
        if not self._shown:
            raise truncated()

    def _whole_packets(self) -> Iterator[Packet]:
        """Without the last, if the recording stops inside it."""
        packets = self._demuxer.from_start()
        last = next(packets)
        for packet in packets:
            yield last
            last = packet
        if last.is_corrupt and self._demuxer.format == "mxf":  # Its header gives a length.
            raise truncated()
        if not (last.is_corrupt or (self._by_bytes and self._demuxer.ending.inside_block)):
            yield last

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

    def packets_from(self, keyframe: int) -> Iterator[Packet]:
        """The packets from a keyframe on, timed by this timeline."""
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
