"""Fetches and decodes a job's inputs into pieces for the model."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

from framequeue.jobs.errors import JobError
from framequeue.jobs.media import MediaInfo
from framequeue.jobs.request import MAX_FRAMES, Input
from framequeue.models.interface import ImageIds, evenly
from framequeue.store.ranges import RangedFile
from framequeue.store.sources import Sources
from framequeue.workers.attempt import Attempt, Piece
from framequeue.workers.child import Child, shared_memory
from framequeue.workers.decoders import Decoders
from framequeue.workers.lending import Loan
from framequeue.workers.pieces import Decoded, Given, Loaded, Order, Shown

TEXT, IDS = MediaInfo(kind="text"), MediaInfo(kind="image")
MAX_SEGMENTS_BYTES = 256 * 2**20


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


def _literal(given: Input) -> tuple[MediaInfo, Given]:
    """An input that is in the job's record."""
    return (IDS, ImageIds(given.image_ids)) if given.image_ids else (TEXT, given.text or "")


def text_piece(attempt: Attempt) -> Piece | None:
    """The piece of a job that has nothing to fetch or decode."""
    if any(given.urls for given in attempt.spec.inputs):
        return None
    inputs = [_literal(given) for given in attempt.spec.inputs]
    attempt.media = [info for info, _ in inputs]
    return Piece(attempt, [given for _, given in inputs])


class Reader:
    def __init__(self, sources: Sources, decoders: Decoders, model: Loaded, exact: bool, timeout: float) -> None:
        self._sources = sources
        self._decoders = decoders
        self._model = model
        self._exact = exact
        self._timeout = timeout

    def read(self, attempt: Attempt, hand_on: Callable[[Piece], None]) -> bool:
        """Whether every piece that has no result yet was handed on."""
        piece = Piece(attempt, [], shared_memory(), threading.Event())
        with ExitStack() as held:
            with ExitStack() as on_error:
                on_error.callback(piece.release)
                decoder = self._read_inputs(piece, held)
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
                assert decoder and before and isinstance(whole, Shown)
                shown = whole._replace(frames=len(times), times=times, span=(start, end))
                piece = Piece(attempt, [shown], memory := shared_memory(), threading.Event(), part)
                self._call(attempt, decoder, "next_segment", files=[memory])
                attempt.unsaved.add(part)
                hand_on(piece)
                before.wait()  # So a video of any length has two segments waiting at most.
        return True

    def _read_inputs(self, piece: Piece, held: ExitStack) -> Child | None:
        """Gives the decoder that has the job's segments to come, if any. `held` keeps it borrowed."""
        attempt = piece.attempt
        decoder = None
        for index, given in enumerate(attempt.spec.inputs):
            with _naming(f"input {index}", len(attempt.spec.inputs) > 1):
                if not given.urls:
                    info, shown = _literal(given)
                elif given.url is not None:
                    (info, shown, _), decoder = self._read_file(piece, given.url, self._order(piece), held)
                else:
                    info, shown = self._read_frames(piece, given.urls, held)
            attempt.media.append(info)
            piece.inputs.append(shown)
        return decoder

    def _read_frames(self, piece: Piece, urls: list[str], held: ExitStack) -> tuple[MediaInfo, Shown]:
        params = piece.attempt.params
        if "frames" in params.model_fields_set:
            urls = evenly(urls, min(params.frames, len(urls)))
        order = replace(self._order(piece), accepts=("image",), zoom=1)
        frames = []
        for number, url in enumerate(urls):
            with _naming(f"frame {number}", needed=True):
                frames.append(self._read_file(piece, url, order, held)[0])
            # The first frame sets the size for all.
            order = replace(order, size=frames[0].shown.size, keeps_shape=False, frames_left=order.frames_left - 1)
        return frames[0].info.model_copy(update={"kind": "video"}), Shown("video", len(urls), order.size)

    def _order(self, piece: Piece) -> Order:
        """For the piece's next input."""
        params = piece.attempt.params
        return Order(
            size=self._model.size,
            keeps_shape=self._model.keeps_shape,
            zoom=params.picture_zoom,
            resample=params.resample or self._model.resample,
            exact=self._exact,
            accepts=params.accepts,
            frames_left=MAX_FRAMES - piece.rows,
            frames=params.frames,
            start=params.start,
            end=params.end,
            keyframes=params.sampling == "keyframes",
            segment_seconds=params.segment_seconds,
            done=frozenset(piece.attempt.results),
        )

    def _read_file(self, piece: Piece, url: str, order: Order, held: ExitStack) -> tuple[Decoded, Child | None]:
        attempt = piece.attempt
        if attempt.ended:
            raise JobError("canceled", "the job is no longer this worker's")
        began = time.perf_counter()
        with ExitStack() as borrowed:
            file = borrowed.enter_context(self._sources.open(url))
            remote: object = file
            attempt.loan = borrowed.enter_context(closing(Loan(remote))) if isinstance(remote, RangedFile) else None
            fetched = time.perf_counter() - began
            attempt.spent("fetch", fetched)
            decoder = borrowed.enter_context(self._decoders.borrow(live=attempt.claim.live))
            assert piece.memory
            files, began = [attempt.loan.file if attempt.loan else file, piece.memory], time.perf_counter()
            decoded: Decoded = self._call(attempt, decoder, "read", order, files=files)
            if not decoded.segments:
                return decoded, None
            attempt.segments, attempt.opening_seconds = decoded.segments, fetched + time.perf_counter() - began
            borrowed.callback(lambda: decoder.alive and decoder.call("close", silence=self._timeout))
            held.enter_context(borrowed.pop_all())
            return decoded, decoder

    def _call(self, attempt: Attempt, decoder: Child, method: str, *arguments: Any, files: list[BinaryIO]) -> Any:
        began = time.perf_counter()
        try:
            return decoder.call(method, *arguments, files=files, silence=self._timeout)
        finally:
            fetching = attempt.loan.settle() if attempt.loan else 0
            attempt.spent("fetch", fetching)
            attempt.spent("decode", time.perf_counter() - began - fetching)
