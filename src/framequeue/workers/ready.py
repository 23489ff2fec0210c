"""The pieces that wait for the model."""

import threading
from collections import deque

from framequeue.workers.attempt import Piece

LIVE_PER_BULK = 9  # As in a claim.


class Ready:
    """Live pieces go first, and bulk ones never starve."""

    def __init__(self) -> None:
        self._live: deque[Piece] = deque()
        self._bulk: deque[Piece] = deque()
        self._overtaken = 0
        self._arrived = threading.Condition()

    def add(self, *pieces: Piece) -> None:
        with self._arrived:
            for piece in pieces:
                (self._live if piece.attempt.claim.live else self._bulk).append(piece)
            self._arrived.notify()

    def wait(self, seconds: float) -> None:
        with self._arrived:
            self._arrived.wait_for(self._next_line, seconds)

    def take(self, taken: int, places: int) -> list[Piece]:
        """Whatever is ready and fits beside the places already taken. Nothing waits for company."""
        joining: list[Piece] = []
        with self._arrived:
            while (line := self._next_line()) and (not taken or taken + line[0].places <= places):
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
