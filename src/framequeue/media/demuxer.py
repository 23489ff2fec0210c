"""The packets of a file's one video stream."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from typing import BinaryIO, TypeAlias, cast

import av
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from framequeue.jobs.errors import JobError
from framequeue.media.boxes import FIRST_BOXES, nested_boxes, read_at
from framequeue.media.refusals import MAX_PIXELS, check_frame_count, check_pixels, corrupt, truncated
from framequeue.processes import release_freed_memory

Packet: TypeAlias = "av.Packet[VideoStream]"

CONTAINERS = ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "ogg", "mxf")
# Recognised only to say that they hold no video.
_AUDIO_CONTAINERS = ("mp3", "wav", "flac", "aac")
# Each seek frees FFmpeg's parser, whose memory glibc may keep without reusing: 90 kB a seek for H.264.
_SEEKS_BETWEEN_RELEASES = 100
_STILLS = Disposition.attached_pic | Disposition.timed_thumbnails


class _NamelessFile:
    """FFmpeg takes a file's name as a hint of its format, and expects a bad seek to fail quietly."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self.read, self.tell = file.read, file.tell

    def seek(self, offset: int, whence: int) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        return self._file.seek(offset) if 0 <= offset <= self._size else -1


def _check_sample_tables(file: BinaryIO, size: int) -> None:
    """FFmpeg takes memory for each frame that an MP4 or MOV header declares, whether or not the file has it."""
    if read_at(file, 4, 4) not in FIRST_BOXES:
        return
    for _, start, end in nested_boxes(file, 0, size, b"moov", b"trak", b"mdia"):
        if any(read_at(file, box.start + 8, 4) == b"vide" for box in nested_boxes(file, start, end, b"hdlr")):
            for sizes in nested_boxes(file, start, end, b"minf", b"stbl", b"stsz"):
                check_frame_count(int.from_bytes(read_at(file, sizes.start + 8, 4)))


class Demuxer:
    def __init__(self, file: BinaryIO, size: int) -> None:
        _check_sample_tables(file, size)
        self._file = _NamelessFile(file, size)
        self.moves = 0  # lets a paused reader notice that it has lost its place
        self._open()
        self.format = self._container.format.name.partition(",")[0]
        if self.stream.codec_context is None:
            raise JobError("unsupported_media", "The video's codec is not supported.")
        check_pixels(self.stream.width, self.stream.height)
        if self.format == "mov" and any(e.pos + e.size > size for e in self.stream.index_entries[-1:]):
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
                metadata_errors="ignore",
                options={"max_pixels": str(MAX_PIXELS)},
                # A playlist or concat script would open other files and addresses.
                container_options={
                    "format_whitelist": ",".join(CONTAINERS + _AUDIO_CONTAINERS),
                    "protocol_whitelist": "none",
                },
            )
        except av.FFmpegError as error:
            message = "The file is not an image or a video in a supported format, or its header is damaged."
            raise JobError("unsupported_media", message) from error
        videos = [stream for stream in self._container.streams.video if not stream.disposition & _STILLS]
        if not videos:
            raise JobError("no_video_stream", "The file has no video stream.")
        self.stream = max(videos, key=lambda stream: bool(stream.disposition & Disposition.default))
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
        return (packet for packet in self._container.demux(self.stream) if packet.size)
