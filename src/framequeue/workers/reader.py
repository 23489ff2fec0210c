"""Fetches and decodes a job's inputs into pieces for the model."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from framequeue.jobs.errors import JobError
from framequeue.jobs.media import Kind, MediaInfo
from framequeue.jobs.request import MAX_FRAMES
from framequeue.store.sources import Sources
from framequeue.workers.attempt import Attempt, Piece
from framequeue.workers.child import Child, shared_memory
from framequeue.workers.decoders import Decoders
from framequeue.workers.pieces import Decoded, Loaded, Order, Shown

TEXT = MediaInfo(kind="text")


@contextmanager
def _naming(place: str, needed: bool) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise type(error)(error.code, f"{place}: {error.message}" if needed else error.message) from error


def _evenly(urls: list[str], count: int) -> list[str]:
    count = min(count, len(urls))
    return [urls[index * (len(urls) - 1) // (count - 1)] for index in range(count)] if count > 1 else urls[:1]


def text_piece(attempt: Attempt) -> Piece | None:
    """The piece of a job that has nothing to fetch or decode."""
    texts: list[Shown | str] = [given.text for given in attempt.spec.inputs if given.text is not None]
    if len(texts) < len(attempt.spec.inputs):
        return None
    attempt.media = [TEXT] * len(texts)
    return Piece(attempt, texts)


class Reader:
    def __init__(self, sources: Sources, decoders: Decoders, model: Loaded, exact: bool, timeout: float) -> None:
        self._sources = sources
        self._decoders = decoders
        self._model = model
        self._exact = exact
        self._timeout = timeout

    def read(self, attempt: Attempt, hand_on: Callable[[Piece], None]) -> None:
        piece = Piece(attempt, [], shared_memory(), threading.Event())
        with ExitStack() as held:
            with ExitStack() as on_error:
                on_error.callback(piece.release)
                decoder = self._read_inputs(piece, held)
                on_error.pop_all()
            hand_on(piece)
            for segment in attempt.segments:
                if attempt.ended:
                    break
                assert decoder and piece.done
                before, shown = piece.done, Shown("video", len(segment.frame_times), segment.frame_times)
                piece = Piece(attempt, [shown], memory := shared_memory(), threading.Event())
                self._call(attempt, decoder, "next_segment", files=[memory])
                hand_on(piece)
                before.wait()  # So a video of any length has two segments in memory at most.

    def _read_inputs(self, piece: Piece, held: ExitStack) -> Child | None:
        """Gives the decoder that has the job's segments to come, if any. `held` keeps it borrowed."""
        attempt, params = piece.attempt, piece.attempt.params
        decoder = None
        for index, given in enumerate(attempt.spec.inputs):
            with _naming(f"input {index}", len(attempt.spec.inputs) > 1):
                if given.text is not None:
                    shown: Shown | str = given.text
                    info = TEXT
                elif given.url is not None:
                    info, decoder = self._read_file(piece, given.url, params.accepts, piece.rows, held)
                    shown = Shown(info.kind, len(info.frame_times or [0]), info.frame_times)
                else:
                    urls = _evenly(given.urls, params.frames) if "frames" in params.model_fields_set else given.urls
                    sizes = []
                    for number, url in enumerate(urls):
                        with _naming(f"frame {number}", needed=True):
                            sizes.append(self._read_file(piece, url, ("image",), piece.rows + number, held)[0])
                    info = sizes[0].model_copy(update={"kind": "video"})
                    shown = Shown("video", len(urls), None)
            attempt.media.append(info)
            piece.inputs.append(shown)
        return decoder

    def _read_file(
        self, piece: Piece, url: str, accepts: tuple[Kind, ...], frames_before: int, held: ExitStack
    ) -> tuple[MediaInfo, Child | None]:
        attempt, params = piece.attempt, piece.attempt.params
        if attempt.ended:
            raise JobError("canceled", "the job is no longer this worker's")
        order = Order(
            size=self._model.size,
            resample=params.resample or self._model.resample,
            exact=self._exact,
            accepts=accepts,
            frames_left=MAX_FRAMES - frames_before,
            frames=params.frames,
            start=params.start,
            end=params.end,
            keyframes=params.sampling == "keyframes",
            segment_seconds=params.segment_seconds,
        )
        began = time.perf_counter()
        with self._sources.open(url) as file, ExitStack() as borrowed:
            attempt.spent("fetch", time.perf_counter() - began)
            decoder = borrowed.enter_context(self._decoders.borrow())
            assert piece.memory
            decoded: Decoded = self._call(attempt, decoder, "read", order, files=[file, piece.memory])
            if not decoded.segments:
                return decoded.info, None
            attempt.segments = decoded.segments
            borrowed.callback(lambda: decoder.alive and decoder.call("close", silence=self._timeout))
            held.enter_context(borrowed.pop_all())
            return decoded.info, decoder

    def _call(self, attempt: Attempt, decoder: Child, method: str, *arguments: Any, files: list[BinaryIO]) -> Any:
        began = time.perf_counter()
        reply = decoder.call(method, *arguments, files=files, silence=self._timeout)
        attempt.spent("decode", time.perf_counter() - began)
        return reply
