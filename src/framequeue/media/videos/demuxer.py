"""The packets of a file's one video stream."""

import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import dropwhile
from typing import BinaryIO, TypeAlias, cast

import av
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from framequeue.media import ebml
from framequeue.media.boxes import FIRST_BOXES, nested_boxes, read_at
from framequeue.media.refusals import (
    MAX_PIXELS,
    check_frame_count,
    check_pixels,
    corrupt,
    truncated,
    unknown_format,
    unsupported,
)
from framequeue.media.truncation import Ending, transport_layout
from framequeue.processes import release_freed_memory
from framequeue.schema.errors import JobError

Packet: TypeAlias = "av.Packet[VideoStream]"

CONTAINERS = ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "ogg", "mxf", "dhav", "ivf")
# Streams with no container, and so no clock: they play at the rate in their headers, or else at 25 frames a second.
BARE_STREAMS = ("h264", "hevc", "mpegvideo", "m4v", "dv", "mjpeg", "mpjpeg")
# Recognised only to say that they hold no video.
_AUDIO_CONTAINERS = ("mp3", "wav", "flac", "aac")
# FFmpeg takes anything with a JPEG inside for Motion JPEG, a PDF too.
_DETECTED = {*CONTAINERS, *BARE_STREAMS, *_AUDIO_CONTAINERS} - {"mjpeg"}
# Each seek frees FFmpeg's parser, whose memory glibc may keep without reusing: 90 kB a seek for H.264.
_SEEKS_BETWEEN_RELEASES = 100
_STILLS = Disposition.attached_pic | Disposition.timed_thumbnails


class _NamelessFile:
    """FFmpeg takes a file's name as a hint of its format, and expects a bad seek to fail quietly."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self.tell = file.tell

    def read(self, count: int) -> bytes:
        return self._file.read(min(count, self._size - self.tell()))

    def seek(self, offset: int, whence: int) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        return self._file.seek(offset) if 0 <= offset <= self._size else -1


def _check_sample_tables(file: BinaryIO, size: int) -> None:
    """FFmpeg takes memory for each frame that an MP4 or MOV header declares, whether or not the file has it."""
    for _, start, end in nested_boxes(file, 0, size, b"moov", b"trak", b"mdia"):
        if any(read_at(file, box.start + 8, 4) == b"vide" for box in nested_boxes(file, start, end, b"hdlr")):
            for sizes in nested_boxes(file, start, end, b"minf", b"stbl", b"stsz"):
                check_frame_count(int.from_bytes(read_at(file, sizes.start + 8, 4)))


class Demuxer:
    def __init__(self, file: BinaryIO, ending: Ending, format: str | None = None) -> None:
        """FFmpeg finds the `format` itself if none is given."""
        head, size = read_at(file, 0, 1024), ending.size
        if head[4:8] in FIRST_BOXES:
            _check_sample_tables(file, size)
        self._is_surely_video = head[4:8] in FIRST_BOXES or head.startswith(ebml.MAGIC) or head[8:12] == b"AVI "
        self._file, self._given_format, self.ending = _NamelessFile(file, size), format, ending
        # A playlist or concat script would open other files and addresses.
        self._options = {"format_whitelist": format or ",".join(_DETECTED), "protocol_whitelist": "none"}
        if transport_layout(head):
            self._options["merge_pmt_versions"] = "1"  # Joined captures may number their streams differently.
        self.moves = 0  # lets a paused reader notice that it has lost its place
        self._open()
        self.format: str = self._container.format.name.partition(",")[0]
        if (context := self.stream.codec_context) is None:
            raise unsupported("its video codec is not supported")
        check_pixels(context.width, context.height)
        last_frames = self.stream.index_entries[-1:] if self.format == "mov" and not ending.inside_block else []
        if any(entry.pos + entry.size > size for entry in last_frames):
            raise truncated()
        if not self.stream.time_base:
            raise corrupt("the video has no clock")
        self.ticks_per_second = float(1 / self.stream.time_base)
        self.usual_frame_ticks = max(1, round(self.ticks_per_second / (self.stream.guessed_rate or 25)))

    def _open(self) -> None:
        self._file.seek(0, os.SEEK_SET)
        try:
            self._container = av.open(
                cast(BinaryIO, self._file),
                "r",
                self._given_format,
                options={"max_pixels": str(MAX_PIXELS)},
                container_options=self._options,
            )
        except av.FFmpegError as error:
            if self._is_surely_video and isinstance(error, av.InvalidDataError | av.EOFError):
                raise corrupt("its header is not valid") from error
            raise unknown_format() from error
        videos = [stream for stream in self._container.streams.video if not stream.disposition & _STILLS]
        if not videos:
            raise JobError("no_video_stream", "The file has no video stream.")
        # An animated AVIF also has a still, as a stream of one frame.
        self.stream = max(
            videos, key=lambda stream: (stream.frames != 1, bool(stream.disposition & Disposition.default))
        )
        for other in self._container.streams:
            if other.index != self.stream.index:
                other.discard = Discard.all

    def close(self) -> None:
        self._container.close()

    @property
    def declared_end(self) -> int:
        """The header's idea of the last tick: it may be the audio's, or zero."""
        if self.stream.duration:
            return (self.stream.start_time or 0) + self.stream.duration
        return round((self._container.duration or 0) / av.time_base * self.ticks_per_second)

    def from_start(self) -> Iterator[Packet]:
        """Packets from the first keyframe on: nothing before it can be decoded."""
        if self.moves:  # no seek is sure to reach the very first packet
            self.close()
            self._open()
        self._move()
        return dropwhile(lambda packet: not packet.is_keyframe, self._packets())

    def from_near(self, place: int, *, in_bytes: bool = False) -> Iterator[Packet]:
        """Packets from about a tick or byte offset. The seek may land late; one that fails gives none."""
        self._move()
        with suppress(av.FFmpegError):
            self._container.seek(place, stream=self.stream, unsupported_byte_offset=in_bytes)
            return self._packets()
        return iter(())

    def _move(self) -> None:
        self.moves += 1
        if self.moves % _SEEKS_BETWEEN_RELEASES == 0:
            release_freed_memory()

    def _packets(self) -> Iterator[Packet]:
        may_break_off, reached = self.ending.inside_block or self.format in BARE_STREAMS, 0
        with suppress(av.InvalidDataError) if may_break_off else nullcontext():
            for packet in self._container.demux(self.stream):
                # Where a joined capture has another stream number, the last packet before it comes only at the end.
                if packet.size and (self.format != "mpegts" or (packet.pos or reached) >= reached):
                    reached = packet.pos or reached
                    yield packet
