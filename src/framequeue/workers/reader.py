"""Fetches and decodes a job's inputs into pieces for the model."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from framequeue.jobs.errors import JobError
from framequeue.jobs.media import MediaInfo
from framequeue.jobs.request import MAX_FRAMES, Input
from framequeue.models.interface import ImageIds, evenly
from framequeue.store.ranges import RangedFile
from framequeue.store.sources import Sources
from framequeue.workers.attempt import Attempt, Piece
from framequeue.workers.child import Child, shared_memory
from framequeue.workers.decoders import Decoders
from framequeue.workers.gathering import gather
from framequeue.workers.lending import Loan
from framequeue.workers.pieces import Decoded, Given, Loaded, Order, Shown

TEXT, IDS = MediaInfo(kind="text"), MediaInfo(kind="image")
MAX_SEGMENTS_BYTES = 256 * 2**20
FILES_A_DECODER = 3  # Of one job at once: the others are being fetched, or wait for a slower one before them.
MOST_FILES = 48  # Each takes descriptors, of which a process often may have only 1,024.


class Read(NamedTuple):
    info: MediaInfo
    given: Given
    ask: Callable[..., Any] | None = None  # Calls the decoder that has the job's segments to come.


@contextmanager
def _naming(place: str, needed: bool) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise type(error)(error.code, f"{place}: {error.message}" if needed else error.message) from error


def _check_result_size(attempt: Attempt) -> None:
    """The whole video's result comes first, and each segment's is much like it."""
    each, count = len(attempt.results.get(0, b"")), len(attempt.segments)
    if each * count > MAX_SEGMENTS_BYTES:
        found = f"{count} segments with {each} bytes of results each are over the limit of {MAX_SEGMENTS_BYTES} bytes"
        raise JobError("too_large", f"{found}; use longer segments or fewer labels, or split the job by start and end")


def _literal(given: Input) -> Read:
    """An input that is in the job's record."""
    return Read(IDS, ImageIds(given.image_ids)) if given.image_ids else Read(TEXT, given.text or "")


def text_piece(attempt: Attempt) -> Piece | None:
    """The piece of a job that has nothing to fetch or decode."""
    if any(given.urls for given in attempt.spec.inputs):
        return None
    inputs = [_literal(given) for given in attempt.spec.inputs]
    attempt.media = [read.info for read in inputs]
    return Piece(attempt, [read.given for read in inputs])


class Reader:
    def __init__(
        self,
        sources: Sources,
        decoders: Decoders,
        model: Loaded,
        exact: bool,
        timeout: float,
        waiting: Callable[[Attempt], AbstractContextManager[None]],
    ) -> None:
        self._waiting = waiting
        self._sources = sources
        self._decoders = decoders
        self._at_once = min(FILES_A_DECODER * decoders.size, MOST_FILES)
        self._model = model
        self._exact = exact
        self._timeout = timeout

    def read(self, attempt: Attempt, hand_on: Callable[[Piece], None]) -> bool:
        """Whether every piece that has no result yet was handed on."""
        piece = Piece(attempt, [], memory := shared_memory(), threading.Event())
        with ExitStack() as held:
            with ExitStack() as on_error:
                on_error.callback(piece.release)
                ask = self._read_inputs(piece, memory, held)
                on_error.pop_all()
            attempt.results = {part: x for part, x in attempt.results.items() if part <= len(attempt.segments)}
            if 0 in attempt.results:
                piece.release()
            else:
                attempt.unsaved.add(0)
                hand_on(piece)
            for part, (start, end, times) in enumerate(attempt.segments, 1):
                if part in attempt.results:
                    continue
                if attempt.ended or attempt.giving_way:
                    return False
                _check_result_size(attempt)
                before, (whole,) = piece.done, piece.inputs
                assert ask and before and isinstance(whole, Shown)
                shown = whole._replace(frames=len(times), times=times, span=(start, end))
                piece = Piece(attempt, [shown], memory := shared_memory(), threading.Event(), part)
                ask("next_segment", files=[memory])
                attempt.unsaved.add(part)
                hand_on(piece)
                before.wait()  # So a video of any length has two segments waiting at most.
        return True

    def _read_inputs(self, piece: Piece, memory: BinaryIO, held: ExitStack) -> Callable[..., Any] | None:
        """`held` keeps a decoder that has segments to come."""
        attempt, inputs = piece.attempt, piece.attempt.spec.inputs
        # What is decoded ahead is no more than a job may have.
        most_frames = max(len(given.frames or ()) or attempt.params.frames for given in inputs)
        reads = [partial(self._read_input, attempt, given, held) for given in inputs]
        with closing(gather(reads, memory, min(self._at_once, MAX_FRAMES // most_frames))) as gathered:
            for index, given in enumerate(inputs):
                with _naming(f"input {index}", len(inputs) > 1):
                    read = next(gathered)
                    attempt.media.append(read.info)
                    piece.inputs.append(read.given)
                    if given.urls and piece.rows > MAX_FRAMES:
                        raise JobError("too_large", f"a job's inputs may come to {MAX_FRAMES} frames; split the job")
        return read.ask

    def _read_input(self, attempt: Attempt, given: Input, held: ExitStack, memory: BinaryIO) -> Read:
        if given.url is not None:
            return self._read_file(attempt, given.url, self._order(attempt), held, memory)
        return self._read_frames(attempt, given.urls, held, memory) if given.urls else _literal(given)

    def _read_frames(self, attempt: Attempt, urls: list[str], held: ExitStack, memory: BinaryIO) -> Read:
        if "frames" in attempt.params.model_fields_set:
            urls = evenly(urls, min(attempt.params.frames, len(urls)))
        order = replace(self._order(attempt), accepts=("image",), animate=False, zoom=1)
        with _naming("frame 0", needed=True):
            info, first, _ = self._read_file(attempt, urls[0], order, held, memory)
        assert isinstance(first, Shown)
        order = replace(order, size=first.size, keeps_shape=False)  # The first frame sets the size for all.
        reads = [partial(self._read_file, attempt, url, order, held) for url in urls[1:]]
        with closing(gather(reads, memory, self._at_once)) as gathered:
            for number in range(1, len(urls)):
                with _naming(f"frame {number}", needed=True):
                    next(gathered)
        return Read(info.model_copy(update={"kind": "video"}), Shown("video", len(urls), first.size))

    def _order(self, attempt: Attempt) -> Order:
        params = attempt.params
        return Order(
            size=self._model.size,
            keeps_shape=self._model.keeps_shape,
            zoom=params.picture_zoom,
            resample=params.resample or self._model.resample,
            exact=self._exact,
            accepts=params.accepts,
            animate="video" in params.accepts and not (params.takes_videos_singly and len(attempt.spec.inputs) > 1),
            frames=params.frames,
            start=params.start,
            end=params.end,
            keyframes=params.sampling == "keyframes",
            segment_seconds=params.segment_seconds,
            done=frozenset(attempt.results),
        )

    def _read_file(self, attempt: Attempt, url: str, order: Order, held: ExitStack, memory: BinaryIO) -> Read:
        if attempt.ended:
            raise JobError("canceled", "the job is no longer this worker's")
        began, claim, waiting = time.perf_counter(), attempt.claim, partial(self._waiting, attempt)
        with ExitStack() as borrowed:
            with waiting():
                file = borrowed.enter_context(self._sources.open(url))
            remote: object = file
            loan = borrowed.enter_context(closing(Loan(remote, waiting))) if isinstance(remote, RangedFile) else None
            fetched = time.perf_counter() - began
            attempt.spent("fetch", fetched)
            borrow = (
                partial(self._decoders.borrow_for_remote_file, claim.key, waiting) if loan else self._decoders.borrow
            )
            decoder = borrowed.enter_context(borrow(live=claim.live))
            ask, began = partial(self._call, attempt, decoder, loan), time.perf_counter()
            decoded: Decoded = ask("read", order, files=[loan.file if loan else file, memory])
            if not decoded.segments:
                return Read(decoded.info, decoded.shown)
            attempt.segments, attempt.opening_seconds = decoded.segments, fetched + time.perf_counter() - began
            borrowed.callback(lambda: decoder.alive and decoder.call("close", silence=self._timeout))
            held.enter_context(borrowed.pop_all())
            return Read(decoded.info, decoded.shown, ask)

    def _call(
        self, attempt: Attempt, decoder: Child, loan: Loan | None, method: str, *arguments: Any, files: list[BinaryIO]
    ) -> Any:
        began = time.perf_counter()
        try:
            return decoder.call(method, *arguments, files=files, silence=self._timeout)
        finally:
            fetching = loan.settle() if loan else 0
            attempt.spent("fetch", fetching)
            attempt.spent("decode", time.perf_counter() - began - fetching)
