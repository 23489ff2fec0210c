"""Commits the segments of a batch's video as they finish, so that another attempt need not repeat them."""

import time
from collections import defaultdict
from contextlib import suppress

from redis import RedisError

from framequeue.store.records import Records
from framequeue.threads import ThreadGroup
from framequeue.workers.attempt import Attempt, Piece
from framequeue.workers.grouping import Grouper

# Taking a video up again means fetching it again, so a turn lasts many times as long as that took.
TURN_PER_OPENING = 10


class Checkpoints:
    def __init__(self, records: Records, shortest_turn: float, parts: ThreadGroup) -> None:
        self._records = records
        self._shortest_turn = shortest_turn
        self._pieces: Grouper[Piece] = Grouper(self._save, parts)

    def restore(self, attempt: Attempt) -> None:
        if attempt.resumable:
            attempt.results, attempt.timings = self._records.saved_pieces(attempt.claim.id)

    def add(self, piece: Piece) -> None:
        if piece.attempt.resumable:
            self._pieces.add(piece)

    def _save(self, group: list[Piece]) -> None:
        by_attempt = defaultdict(list)
        for piece in group:
            by_attempt[piece.attempt].append(piece)
        for attempt, pieces in by_attempt.items():
            results = {piece.part: attempt.results[piece.part] for piece in pieces}
            cost = sum(piece.places for piece in pieces if piece.part)  # The claim has paid for the first.
            with suppress(RedisError):  # They are in memory still, and the job's own commit has them all.
                advice = self._records.save_pieces(attempt.claim, results, cost, attempt.timings)
                turn = max(self._shortest_turn, TURN_PER_OPENING * attempt.opening_seconds)
                if advice == "stop" or (advice == "share" and time.monotonic() - attempt.began > turn):
                    attempt.giving_way = True
            attempt.unsaved.difference_update(results)
