"""Makes thumbnails, for the API and for batches' reports."""

import logging
import threading
import time
from contextlib import closing, suppress

from framequeue.inputs.sources import Sources
from framequeue.sandbox.child import ChildDied
from framequeue.sandbox.decoder_pool import DecoderPool
from framequeue.sandbox.remote_file import DecoderFile
from framequeue.schema.errors import JobError
from framequeue.state import thumbnails
from framequeue.state.connection import State
from framequeue.state.errors import RedisError
from framequeue.state.thumbnails import ThumbnailTask
from framequeue.threads import in_background

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
IDLE_SECONDS = 60
LONGEST_SECONDS = 20


class Thumbnails:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._decoders = DecoderPool(1)
        self._last_used = 0.0

    def serve_until(self, state: State, stopping: threading.Event) -> None:
        """Answers the API's tasks. A decoder stays only while they come, since most of the time none do."""
        while not stopping.is_set():
            try:
                if task := thumbnails.take(state):
                    try:
                        thumbnails.answer(state, task, self.make(task))
                    except JobError as error:
                        thumbnails.answer(state, task, error)
            except RedisError:
                stopping.wait(RETRY_SECONDS)
            if time.monotonic() - self._last_used > IDLE_SECONDS:
                self._decoders.close_idle()

    def make(self, task: ThumbnailTask) -> bytes:
        """Returns a JPEG within `LONGEST_SECONDS`, or raises `JobError`."""
        self._last_used = time.monotonic()
        try:
            return in_background(self._decode_or_retry, task, self._last_used + LONGEST_SECONDS).result(LONGEST_SECONDS)
        except JobError:
            raise
        except TimeoutError:
            raise JobError("no_thumbnail", f"the file could not be read in {LONGEST_SECONDS} s") from None
        except ChildDied as death:
            raise JobError("no_thumbnail", f"the decoder {death}") from None
        except Exception as error:  # Such as a full temporary disk.
            log.exception("could not make a thumbnail")
            raise JobError("no_thumbnail", f"the dispatcher met {type(error).__name__}; its log has more") from error

    def _decode_or_retry(self, task: ThumbnailTask, deadline: float) -> bytes:
        with suppress(OSError):  # Out of descriptors or memory, which may pass.
            return self._decode(task, deadline)
        time.sleep(RETRY_SECONDS)
        return self._decode(task, deadline)

    def _decode(self, task: ThumbnailTask, deadline: float) -> bytes:
        with (
            self._sources.open(task.url, deadline) as file,
            closing(DecoderFile(file)) as source,
            self._decoders.borrow(live=True) as decoder,
        ):
            try:
                arguments = (task.size, task.start, task.end, deadline - time.monotonic())
                jpeg: bytes = decoder.call("thumbnail", *arguments, files=[source.file], silence=LONGEST_SECONDS)
                return jpeg
            finally:
                source.fetch_seconds()
