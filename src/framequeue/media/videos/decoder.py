"""Decode chosen frames, and as little else as the codec allows."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, groupby, islice
from queue import SimpleQueue
from typing import NamedTuple

import av

from framequeue.media.refusals import corrupt, unknown_format, unsupported
from framequeue.media.videos.codec import Codec
from framequeue.media.videos.demuxer import BARE_STREAMS, Demuxer, Packet
from framequeue.media.videos.indexed_timeline import IndexedTimeline, has_dependable_index
from framequeue.media.videos.scanned_timeline import ScannedTimeline
from framequeue.schema.errors import JobError

# FFmpeg's own VP8 and VP9 decoders drop the alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MOST_THREADS = 16
# A skipped frame takes one of FFmpeg's threads and leaves it idle, so a thread a core would not fill the cores.
_THREADS_A_CORE = 3
# Groups decoded side by side are held in memory, so only so many, and only small ones.
_MOST_LANES = 4
_MOST_FRAMES_AHEAD = 4
_MOST_BYTES_AHEAD = 2**25
# With intra refresh a "keyframe" only begins to rebuild the picture, which may take more than its own group.
_MOST_OPENING_PACKETS, _MOST_GROUPS_BACK = 2000, 4


class _Group(NamedTuple):
    keyframe: int
    wanted: deque[int]  # the ticks still to be given out


class FrameDecoder:
    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer = demuxer
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._cores = min(cores, _MOST_THREADS)
        self._threads = threads = min(_THREADS_A_CORE * cores, _MOST_THREADS) if cores > 1 else 1
        packets = demuxer.from_start()
        if (keyframe := next(packets, None)) is None:
            raise self._no_frames()
        if keyframe.has_sidedata("encryption_info") or "enc_key_id" in demuxer.stream.metadata:
            raise unsupported("the video is encrypted")
        self._codec = Codec(demuxer.stream.codec_context, keyframe, threads)
        self.timeline: IndexedTimeline | ScannedTimeline
        # Only a decoded frame tells the rotation, and which frame is really the first.
        if has_dependable_index(demuxer):
            opening = keyframe.pts or 0
            frame = self._first_indexed_frame(chain([keyframe], packets))
            self.timeline = IndexedTimeline(demuxer, opening, opening if frame.pts is None else frame.pts)
        else:
            self.timeline = ScannedTimeline(demuxer)
            first, frame = self._first_scanned_frame()
            self.timeline.start_at(first)
        self.first_frame = frame
        tags = {name.lower(): value for name, value in demuxer.stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and _ALPHA_DECODERS.get(self._codec.name) in av.codecs_available:
            self._codec = self._codec.copy(threads, name=_ALPHA_DECODERS[self._codec.name])
        # Interlaced H.264 may spread a frame over two packets.
        has_fields = self._codec.name == "h264" and frame.interlaced_frame
        self._packets_are_frames = not (self.timeline.untimed or has_fields)

    def _first_indexed_frame(self, packets: Iterator[Packet]) -> av.VideoFrame:
        """The opening packets are nearly always enough, but a field is half a frame, and intra refresh takes many."""
        frame = next(self._codec.decode(_opening_packets(packets)), None)
        frame = frame or next(self._codec.decode(islice(self._demuxer.from_start(), _MOST_OPENING_PACKETS)), None)
        if frame is None:
            raise self._no_frames()
        return frame

    def _first_scanned_frame(self) -> tuple[int, av.VideoFrame]:
        with suppress(av.InvalidDataError):
            for found in self._every_frame_from(self.timeline.keyframe_for(self.timeline.first)):
                return found
        raise self._no_frames()

    def _no_frames(self) -> JobError:
        if self._demuxer.format in BARE_STREAMS:  # They have no signature, so FFmpeg only guessed.
            return unknown_format()
        return corrupt("it holds no whole video frame")

    def frames_at(self, ticks: Iterable[int]) -> Iterator[av.VideoFrame]:
        """The frame for each of some distinct, ascending ticks of the timeline."""
        groups = [_Group(key, deque(run)) for key, run in groupby(ticks, self.timeline.keyframe_for)]
        for group, ready in zip(groups, self._decode_ahead(groups), strict=True):
            yield from ready
            while group.wanted:
                for frame in self._decode_group(*group):
                    moves = self._demuxer.moves
                    yield frame
                    if self._demuxer.moves != moves:  # the caller picked or read other frames meanwhile
                        break

    def _decode_ahead(self, groups: Sequence[_Group]) -> Iterator[list[av.VideoFrame]]:
        """For each group, those of its frames that a pool of decoders has ready.

        A keyframe is most of the work for a lone frame, and FFmpeg's own threads cannot share that.
        """
        lanes = min(self._cores, len(groups), _MOST_LANES)
        if lanes < 2 or not (self._packets_are_frames and self._codec.can_be_copied):
            yield from ([] for _ in groups)
            return
        idle: SimpleQueue[Codec] = SimpleQueue()
        for _ in range(lanes):
            idle.put(self._codec.copy(threads=self._cores // lanes))

        def decode(packets: list[Packet], wanted: deque[int]) -> list[av.VideoFrame]:
            codec = idle.get()
            try:
                return list(_exact_frames(codec, packets, wanted)) if packets else []
            finally:
                idle.put(codec)

        with ThreadPoolExecutor(lanes) as pool:
            running: deque[Future[list[av.VideoFrame]]] = deque()
            for group in groups:
                running.append(pool.submit(decode, self._packets_if_few(*group), group.wanted))
                if len(running) == 2 * lanes:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def _packets_if_few(self, keyframe: int, wanted: deque[int]) -> list[Packet]:
        if len(wanted) > _MOST_FRAMES_AHEAD:
            return []
        packets, size = [], 0
        for packet in _up_to_last(self.timeline.packets_from(keyframe), set(wanted)):
            packets.append(packet)
            if (size := size + packet.size) > _MOST_BYTES_AHEAD:
                return []
        return packets

    def _decode_group(self, keyframe: int, wanted: deque[int]) -> Iterator[av.VideoFrame]:
        """Take ticks from `wanted` as their frames are found, trying the cheapest way first."""
        if self._packets_are_frames:
            packets = _up_to_last(self.timeline.packets_from(keyframe), set(wanted))
            yield from _exact_frames(self._codec, packets, wanted)
        if wanted:
            with suppress(av.InvalidDataError):
                yield from _frames_on_screen(self._every_frame_from(keyframe), wanted)
        for _ in range(_MOST_GROUPS_BACK):
            if wanted:  # these frames lean on the group before
                keyframe = self.timeline.keyframe_for(keyframe - 1)
                yield from _frames_on_screen(self._every_frame_from(keyframe), wanted)
        if wanted:
            raise corrupt("some of its frames are missing")

    def scan(self, start: int, *, skim: bool) -> Iterator[tuple[int, av.VideoFrame]]:
        """Frames with their ticks, from the keyframe for `start` on; to `skim` gives fewer and rougher ones.

        Nothing else may be read meanwhile.
        """
        codec = self._codec.copy(self._threads, rough=True) if skim and self._codec.can_be_copied else self._codec
        keyframe = self.timeline.keyframe_for(start)
        frames = codec.scan(self.timeline.packets_from(keyframe), skim=skim and self._packets_are_frames)
        return self._with_ticks(frames, keyframe)

    def _every_frame_from(self, keyframe: int) -> Iterator[tuple[int, av.VideoFrame]]:
        return self._with_ticks(self._codec.decode(self.timeline.packets_from(keyframe)), keyframe)

    def _with_ticks(self, frames: Iterator[av.VideoFrame], keyframe: int) -> Iterator[tuple[int, av.VideoFrame]]:
        untimed = self.timeline.untimed
        last = []
        for frame in frames:
            if (tick := frame.dts if untimed else frame.pts) is not None:
                yield tick, frame
            elif untimed:  # no packet pushed it out of the decoder, so it is among the video's last
                last.append(frame)
        if last:
            yield from zip(self.timeline.span_at(keyframe).frames[-len(last) :], last, strict=False)


def _opening_packets(packets: Iterator[Packet]) -> Iterator[Packet]:
    """Up to the first packet that is shown, and those after it that are shown before it."""
    shown = None
    for packet in packets:
        if shown is not None and (packet.pts is None or packet.pts > shown):
            return
        yield packet
        if shown is None and not packet.is_discard:
            shown = packet.pts or 0


def _up_to_last(packets: Iterator[Packet], unsent: set[int]) -> Iterator[Packet]:
    for packet in packets:
        yield packet
        if packet.pts is not None and not packet.is_discard:
            unsent.discard(packet.pts)
        if not unsent:
            return


def _exact_frames(codec: Codec, packets: Iterable[Packet], wanted: deque[int]) -> Iterator[av.VideoFrame]:
    """Stop at the first wanted frame that is missing or damaged, and leave it and the rest in `wanted`."""
    with suppress(av.InvalidDataError):
        for frame in codec.decode(packets, only=set(wanted)):
            if frame.is_corrupt:
                return
            if frame.pts == wanted[0]:
                wanted.popleft()
                yield frame
            if not wanted or frame.pts is None or frame.pts > wanted[0]:
                return


def _frames_on_screen(decoded: Iterator[tuple[int, av.VideoFrame]], wanted: deque[int]) -> Iterator[av.VideoFrame]:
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
