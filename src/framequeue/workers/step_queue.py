"""The pieces that wait for the model."""

import threading
import time
from collections import deque

from framequeue.state.script import LIVE_PER_BULK
from framequeue.workers.attempt import Piece

# A step and its commit cost the same for one piece as for many, which shows with a fast model.
FILLING_SECONDS = 0.02


class StepQueue:
    """Live pieces go first, and bulk ones never starve."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._live: deque[Piece] = deque()
        self._bulk: deque[Piece] = deque()
        self._overtaken = 0
        self._due = 0.0  # When the bulk pieces stop waiting for more.
        self._arrived = threading.Condition()

    def add(self, *pieces: Piece) -> None:
        with self._arrived:
            for piece in pieces:
                if not self._bulk:
                    self._due = time.monotonic() + FILLING_SECONDS
                    self._arrived.notify()
                (self._live if piece.attempt.claim.live else self._bulk).append(piece)
                # A segment's decoder stands still until the segment is taken.
                if self._live or piece.assembly.segments or len(self._bulk) * piece.places >= self._places:
                    self._due = 0
                    self._arrived.notify()

    @property
    def due(self) -> bool:
        return bool(self._live or (self._bulk and self._due <= time.monotonic()))

    def wait(self, seconds: float) -> None:
        """Until there is a step to make. A live piece never waits for others."""
        with self._arrived:
            if self._arrived.wait_for(self._next_line, seconds):
                self._arrived.wait_for(lambda: not self._due, max(0, self._due - time.monotonic()))

    def take(self, taken: int) -> list[Piece]:
        """Whatever is ready and fits beside the places already taken."""
        joining: list[Piece] = []
        with self._arrived:
            while (line := self._next_line()) and (not taken or taken + line[0].places <= self._places):
                piece = line.popleft()
                if piece.attempt.ended:
                    piece.release()
                    continue
                joining.append(piece)
                taken += piece.places
                self._overtaken = self._overtaken + piece.places if line is self._live and self._bulk else 0
        return joining

    def _next_line(self) -> deque[Piece]:
        return self._bulk if self._bulk and (self._overtaken >= LIVE_PER_BULK or not self._live) else self._live
