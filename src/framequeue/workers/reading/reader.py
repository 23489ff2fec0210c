"""Fetches and decodes a job's inputs into pieces for the model."""

import threading
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from framequeue.inputs.sources import Sources
from framequeue.models.interface import ImageIds, evenly
from framequeue.sandbox.child import Child, shared_memory
from framequeue.sandbox.decoder_pool import DecoderPool
from framequeue.sandbox.messages import SCANNING, Decoded, DecodeOptions, FrameBlock
from framequeue.sandbox.remote_file import DecoderFile
from framequeue.schema.errors import JobError
from framequeue.schema.media import MediaInfo, Segment
from framequeue.schema.request import MAX_FRAMES, Input
from framequeue.workers.attempt import Assembly, Attempt, Piece, Saved, count_rows
from framequeue.workers.messages import LoadedModel, ModelInput
from framequeue.workers.reading.parallel_decode import decode_in_parallel

TEXT, IDS = MediaInfo(kind="text"), MediaInfo(kind="image")
MAX_SEGMENTS_BYTES = 256 * 2**20
FILES_A_DECODER = 3  # Of one job at once: the others are being fetched, or wait for a slower one before them.
MOST_FILES = 48  # Each takes descriptors, of which a process often may have only 1,024.


class ReadInput(NamedTuple):
    info: MediaInfo
    given: ModelInput
    segments: Sequence[Segment] = ()
    decode_segment: Callable[..., Any] | None = None  # Calls the decoder that still has the video open.
    seconds: float = 0  # In fetching and decoding so far, but for finding the cuts.
    cuts: list[float] | None = None


@contextmanager
def _naming(place: str, needed: bool) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise type(error)(error.code, f"{place}: {error.message}" if needed else error.message) from error


def _check_result_size(assembly: Assembly) -> None:
    """The whole video's result comes first, and each segment's is much like it."""
    each, count = len(assembly.results.get(0, b"")), len(assembly.segments)
    if each * count > MAX_SEGMENTS_BYTES:
        found = f"{count} segments with {each} bytes of results each are over the limit of {MAX_SEGMENTS_BYTES} bytes"
        raise JobError("too_large", f"{found}; use longer segments or fewer labels, or split the job by start and end")


def _no_longer_ours() -> JobError:
    return JobError("canceled", "the job is no longer this worker's")


def _literal(given: Input) -> ReadInput:
    """An input that is in the job's record."""
    return ReadInput(IDS, ImageIds(given.image_ids)) if given.image_ids else ReadInput(TEXT, given.text or "")


def text_piece(attempt: Attempt) -> Piece | None:
    """The piece of a job that has nothing to fetch or decode."""
    if any(given.urls for given in attempt.spec.inputs):
        return None
    inputs = [_literal(given) for given in attempt.spec.inputs]
    return Piece(Assembly(attempt, [read.info for read in inputs]), [read.given for read in inputs])


def _segment_pieces(whole: Piece, video: ReadInput, saved: Container[int]) -> Iterator[Piece]:
    for part, (start, end, times) in enumerate(video.segments, 1):
        if part not in saved:
            _check_result_size(whole.assembly)
            assert video.decode_segment and isinstance(video.given, FrameBlock)
            frames = video.given._replace(frames=len(times), times=times, span=(start, end))
            piece = Piece(whole.assembly, [frames], memory := shared_memory(), threading.Event(), part)
            video.decode_segment(len(times), files=[memory])
            yield piece


@dataclass(eq=False)
class Reader:
    _sources: Sources
    _decoders: DecoderPool
    _model: LoadedModel
    _exact: bool
    _timeout: float
    _waiting: Callable[[Attempt], AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self._at_once = min(FILES_A_DECODER * self._decoders.size, MOST_FILES)

    @contextmanager
    def read(self, attempt: Attempt, saved: Saved) -> Iterator[tuple[Assembly, Iterator[Piece]]]:
        """Decodes the job's inputs. Yields its assembly, and its pieces whose results are not among the `saved`.

        A video's segments are decoded as they are asked for.
        """
        with ExitStack() as held:
            with ExitStack() as on_error:
                memory = on_error.enter_context(shared_memory())
                inputs = self._read_inputs(attempt, self._decode_options(attempt, saved), held, memory)
                on_error.pop_all()
            last = inputs[-1]  # A job with segments has one input.
            results = {part: result for part, result in saved.results.items() if part <= len(last.segments)}
            assembly = Assembly(attempt, [x.info for x in inputs], last.segments, results, last.seconds, last.cuts)
            whole = Piece(assembly, [read.given for read in inputs], memory, threading.Event())
            if 0 in results:
                whole.release()
            yield assembly, chain([] if 0 in saved.results else [whole], _segment_pieces(whole, last, saved.results))

    def _read_inputs(
        self, attempt: Attempt, options: DecodeOptions, held: ExitStack, memory: BinaryIO
    ) -> list[ReadInput]:
        """`held` keeps a decoder that has segments to come."""
        inputs, done, rows = attempt.spec.inputs, list[ReadInput](), 0
        # What is decoded ahead is no more than a job may have.
        a_video = MAX_FRAMES if attempt.params.fps else attempt.params.frames
        most_frames = max(len(given.frames or ()) or a_video for given in inputs)
        reads = [partial(self._read_input, attempt, given, options, held) for given in inputs]
        with closing(decode_in_parallel(reads, memory, min(self._at_once, MAX_FRAMES // most_frames))) as decoded:
            for index, given in enumerate(inputs):
                with _naming(f"input {index}", len(inputs) > 1):
                    done.append(next(decoded))
                    if (rows := rows + count_rows([done[-1].given])) > MAX_FRAMES and given.urls:
                        raise JobError("too_large", f"a job's inputs may come to {MAX_FRAMES} frames; split the job")
        return done

    def _read_input(
        self, attempt: Attempt, given: Input, options: DecodeOptions, held: ExitStack, memory: BinaryIO
    ) -> ReadInput:
        if given.url is not None:
            return self._read_file(attempt, given.url, options, held, memory)
        return self._read_frames(attempt, given.urls, options, held, memory) if given.urls else _literal(given)

    def _read_frames(
        self, attempt: Attempt, urls: list[str], options: DecodeOptions, held: ExitStack, memory: BinaryIO
    ) -> ReadInput:
        if "frames" in attempt.params.model_fields_set:
            urls = evenly(urls, min(attempt.params.frames, len(urls)))
        options = replace(options, accepts=("image",), animate=False, zoom=1)
        with _naming("frame 0", needed=True):
            info, first, *_ = self._read_file(attempt, urls[0], options, held, memory)
        assert isinstance(first, FrameBlock)
        options = replace(options, size=first.size, keeps_shape=False)  # The first frame sets the size for all.
        reads = [partial(self._read_file, attempt, url, options, held) for url in urls[1:]]
        with closing(decode_in_parallel(reads, memory, self._at_once)) as decoded:
            for number in range(1, len(urls)):
                with _naming(f"frame {number}", needed=True):
                    next(decoded)
        return ReadInput(info.model_copy(update={"kind": "video"}), FrameBlock("video", len(urls), first.size))

    def _decode_options(self, attempt: Attempt, saved: Saved) -> DecodeOptions:
        params = attempt.params
        return DecodeOptions(
            size=self._model.size,
            keeps_shape=self._model.keeps_shape,
            zoom=params.picture_zoom,
            resample=params.resample or self._model.resample,
            exact=self._exact,
            accepts=params.accepts,
            animate="video" in params.accepts and not (params.takes_videos_singly and len(attempt.spec.inputs) > 1),
            choice=params.frame_choice,
            done=frozenset(saved.results),
            cuts=saved.cuts,
        )

    def _read_file(
        self, attempt: Attempt, url: str, options: DecodeOptions, held: ExitStack, memory: BinaryIO
    ) -> ReadInput:
        if attempt.ended:
            raise _no_longer_ours()
        began, claim, waiting = time.perf_counter(), attempt.claim, partial(self._waiting, attempt)
        with ExitStack() as borrowed:
            with waiting():
                file = borrowed.enter_context(self._sources.open(url))
            source = borrowed.enter_context(closing(DecoderFile(file, waiting)))
            attempt.timings.add(fetch=(fetched := time.perf_counter() - began))
            pool = self._decoders
            borrow = partial(pool.borrow_for_remote_file, claim.key, waiting) if source.remote else pool.borrow
            decoder = borrowed.enter_context(borrow(live=claim.live))
            call, began = partial(self._call, attempt, decoder, source), time.perf_counter()
            decoded: Decoded = call("read", options, files=[source.file, memory])
            if not decoded.segments:
                return ReadInput(decoded.info, decoded.shown)
            borrowed.callback(lambda: decoder.alive and decoder.call("close", silence=self._timeout))
            held.enter_context(borrowed.pop_all())
            seconds = fetched + time.perf_counter() - began - decoded.scan_seconds
            next_segment = partial(call, "next_segment")
            return ReadInput(decoded.info, decoded.shown, decoded.segments, next_segment, seconds, decoded.cuts)

    def _call(
        self, attempt: Attempt, decoder: Child, source: DecoderFile, method: str, *arguments: Any, files: list[BinaryIO]
    ) -> Any:
        def stop_needless_scan(step: str) -> None:
            if step == SCANNING and attempt.ended:
                decoder.close()
                raise _no_longer_ours()

        began = time.perf_counter()
        try:
            return decoder.call(method, *arguments, files=files, silence=self._timeout, report=stop_needless_scan)
        finally:
            fetching = source.fetch_seconds()
            attempt.timings.add(fetch=fetching, decode=time.perf_counter() - began - fetching)
