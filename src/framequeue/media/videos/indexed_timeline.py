"""The timeline of an MP4 or Matroska file: its index finds a keyframe, and only that group is read."""

from array import array
from bisect import bisect_right, insort
from collections.abc import Iterator
from itertools import chain, pairwise

from framequeue.media.refusals import corrupt
from framequeue.media.videos.demuxer import Demuxer, Packet
from framequeue.media.videos.timeline import Span, Timeline

_FOREVER = 2**62


def has_dependable_index(demuxer: Demuxer) -> bool:
    if demuxer.ending.inside_block:
        return False
    if demuxer.format == "mov":  # an edit list of several parts puts the index out of order
        ticks = (entry.timestamp for entry in demuxer.stream.index_entries)
        return all(earlier <= later for earlier, later in pairwise(ticks))
    return demuxer.format == "matroska"


class IndexedTimeline(Timeline):
    untimed = False

    def __init__(self, demuxer: Demuxer, opening: int, first: int) -> None:
        """`opening` is the tick of the first keyframe, and `first` that of the first frame shown."""
        self._demuxer, self._opening, self.first = demuxer, opening, first
        self._spans: list[Span] = []
        self._declared_end = demuxer.declared_end
        last = self.span_at(_FOREVER)
        # An edit list may cut the last frame short.
        is_clipped = demuxer.format == "mov" and last.frames[-1] < self._declared_end < last.stop
        self.end = self._declared_end if is_clipped else last.stop

    def span_at(self, tick: int) -> Span:
        tick = max(tick, self.first)
        count = bisect_right(self._spans, tick, key=_start)
        if count and tick < self._spans[count - 1].stop:
            return self._spans[count - 1]
        for keyframe, packets in self._landings(tick):
            span = self._read_span(keyframe, packets, tick)
            if span.frames and _start(span) <= tick:
                insort(self._spans, span, key=_start)
                return span
        raise corrupt("its frames are not where its index says")

    def packets_from(self, keyframe: int) -> Iterator[Packet]:
        """The packets from a keyframe on."""
        for _, packets in self._landings(keyframe):
            for packet in packets:
                if packet.is_keyframe and packet.pts == keyframe:
                    return chain([packet], packets)
                if packet.is_keyframe and not packet.is_discard and (packet.pts or 0) > keyframe:
                    break
        raise corrupt("a keyframe is not where its index says")

    def _landings(self, tick: int) -> Iterator[tuple[int, Iterator[Packet]]]:
        """Ever earlier keyframes at or before a tick, each with the packets from it on."""
        target = self._declared_end if tick == _FOREVER else tick
        step = self._demuxer.usual_frame_ticks
        while True:
            from_start = target < min(self._opening, self.first)
            packets = self._demuxer.from_start() if from_start else self._demuxer.from_near(target)
            keyframe = next((packet for packet in packets if packet.is_keyframe), None)
            if keyframe is not None and keyframe.pts is not None:
                if keyframe.pts <= max(tick, self._opening):
                    yield keyframe.pts, chain([keyframe], packets)
                target = min(target, keyframe.pts)
            if from_start:
                return
            target, step = target - step, step * 2

    def _read_span(self, opening: int, packets: Iterator[Packet], tick: int) -> Span:
        """Read up to the first keyframe after `tick`, and the frames stored after it but shown before."""
        # Frames shown before the opening keyframe belong to the group before, if there is one.
        earliest = self.first if opening == self._opening else max(opening, self.first)
        frames, keyframes = array("q"), array("q")
        closing, last, end = None, earliest, earliest
        for packet in packets:
            if (pts := packet.pts) is None or packet.is_discard or pts < earliest:
                continue
            if closing is not None and pts > closing:
                break
            if pts >= last:
                last, end = pts, pts + (packet.duration or self._demuxer.usual_frame_ticks)
            frames.append(pts)
            if packet.is_keyframe:
                keyframes.append(pts)
                closing = pts if pts > tick else None
        stop = end if closing is None else closing
        return Span(array("q", sorted(frames)), array("q", sorted(keyframes)), opening, stop)


def _start(span: Span) -> int:
    return span.frames[0]
