"""Saves the segments of a batch's video as they finish, so that another attempt need not repeat them."""

import time
from collections import defaultdict
from contextlib import suppress
from weakref import WeakKeyDictionary, WeakSet

import orjson

from framequeue.state.claims import save_pieces, saved_pieces
from framequeue.state.connection import State
from framequeue.state.errors import RedisError
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Attempt, Piece, Saved
from framequeue.workers.group_commit import GroupCommit

# Taking a video up again means fetching it again, so a turn lasts many times as long as that took.
TURN_PER_OPENING = 10
# The cuts are saved with the first results, as if they were a part: they take long to find, and they number the rest.
CUTS = -1


def _is_resumable(attempt: Attempt) -> bool:
    """Only a batch's input is known to be the same file at the next attempt."""
    return attempt.claim.in_batch and attempt.params.is_segmented


class Checkpoints:
    """Only its own thread changes what it knows of an attempt."""

    def __init__(self, state: State, shortest_turn: float, threads: ThreadGroup) -> None:
        self._state = state
        self._shortest_turn = shortest_turn
        self._pieces: GroupCommit[Piece] = GroupCommit(self._save, threads)
        self._saved: WeakKeyDictionary[Attempt, int] = WeakKeyDictionary()
        self._giving_way: WeakSet[Attempt] = WeakSet()
        self._cuts_saved: WeakSet[Attempt] = WeakSet()

    def restore(self, attempt: Attempt) -> Saved:
        """Returns what earlier attempts have saved, and adds their timings to this one's."""
        results, timings = saved_pieces(self._state, attempt.claim.id) if _is_resumable(attempt) else ({}, {})
        attempt.timings.add(**timings)
        cuts = orjson.loads(results.pop(CUTS, b"null"))
        return Saved(results, cuts)

    def add(self, piece: Piece) -> None:
        if _is_resumable(piece.attempt):
            self._pieces.add(piece)

    def saved_count(self, attempt: Attempt) -> int:
        return self._saved.get(attempt, 0)

    def must_give_way(self, attempt: Attempt) -> bool:
        """Whether it should start no more segments, and go back to the queue."""
        return attempt in self._giving_way

    def _save(self, group: list[Piece]) -> None:
        by_assembly = defaultdict(list)
        for piece in group:
            by_assembly[piece.assembly].append(piece)
        for assembly, pieces in by_assembly.items():
            attempt, results = assembly.attempt, {piece.part: assembly.results[piece.part] for piece in pieces}
            cost = sum(piece.places for piece in pieces if piece.part)  # The claim has paid for the first.
            if assembly.cuts is not None and attempt not in self._cuts_saved:
                results[CUTS] = orjson.dumps(assembly.cuts)
            with suppress(RedisError):  # They are in memory still, and the job's own commit has them all.
                advice = self._state.run(save_pieces(attempt.claim, results, cost, attempt.timings.totals()))
                self._cuts_saved.add(attempt)
                turn = max(self._shortest_turn, TURN_PER_OPENING * assembly.opening_seconds)
                if advice == "stop" or (advice == "share" and time.monotonic() - attempt.began > turn):
                    self._giving_way.add(attempt)
            self._saved[attempt] = self.saved_count(attempt) + len(pieces)
