"""Makes the thumbnails that are ordered. A child process does, since a decoder can crash or hang."""

import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from io import BytesIO

from redis import RedisError

from framequeue.jobs.errors import JobError
from framequeue.logs import show_logs
from framequeue.processes import Process, cap_decoder_memory, python_command
from framequeue.settings import Settings
from framequeue.store.previews import Order, Orders
from framequeue.store.records import failure
from framequeue.store.sources import Sources, open_blobs

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
RESTART_SECONDS = 2
IDLE_SECONDS = 60
LONGEST_SECONDS = 20
NICENESS = 10  # Jobs come first.


def tend_previews(settings: Settings, stopping: threading.Event) -> None:
    """Keeps a child for as long as orders come, so that nobody pays for a dashboard that is not open."""
    orders = Orders(settings)
    while not stopping.wait(POLL_SECONDS):
        try:
            if orders.wait():
                _run_child(settings, stopping)
        except RedisError:
            pass
        except OSError as error:  # Out of descriptors or memory, which passes.
            log.warning("cannot start the process that makes thumbnails: %s", error)
            stopping.wait(RESTART_SECONDS)


def _run_child(settings: Settings, stopping: threading.Event) -> None:
    # The settings go by a socket: anyone could read the secrets in its arguments, and a file needs room on a disk.
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            child = Process(python_command(__name__, str(theirs.fileno())), pass_fds=[theirs.fileno()])
        try:
            ours.sendall(pickle.dumps(settings))
            while child.exit_code is None and not stopping.wait(POLL_SECONDS):
                pass
        finally:
            child.stop()


def _preview(sources: Sources, order: Order) -> bytes:
    """A JPEG. Of a video, it is the middle of that part."""
    from framequeue.media import Video, open_media

    size = (order.size, order.size)
    with sources.open(order.url) as file, open_media(file) as media:
        if isinstance(media, Video):
            # A search must show the frame that matched; any frame will do for a whole video.
            (picture,) = media.read(media.pick(1, order.start, order.end, keyframes=order.end is None), size)
        else:
            picture = media.read(size)
    picture.thumbnail(size)
    picture.save(jpeg := BytesIO(), "JPEG", quality=80)
    return jpeg.getvalue()


def _main() -> None:
    os.nice(NICENESS)
    cap_decoder_memory()
    with os.fdopen(int(sys.argv[1]), "rb") as given:
        settings = pickle.load(given)
    show_logs(settings.log_format)
    orders, sources = Orders(settings), Sources(settings, open_blobs(settings))
    last_order = time.monotonic()
    while time.monotonic() - last_order < IDLE_SECONDS:
        if order := orders.take():
            signal.alarm(LONGEST_SECONDS)  # With no handler it ends the process, even inside a C call.
            try:
                answer = _preview(sources, order)
            except JobError as error:
                answer = failure(error)
            except Exception as error:  # Such as a full temporary disk, or the cap on memory.
                log.exception("could not make a thumbnail")
                answer = failure(
                    JobError("no_thumbnail", f"the dispatcher met {type(error).__name__}; its log has more")
                )
            signal.alarm(0)
            orders.answer(order, answer)
            last_order = time.monotonic()


if __name__ == "__main__":
    with suppress(RedisError):
        _main()
