"""Finds rows that an output already has for the same bytes, whatever their time or address was."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from framequeue.dispatcher.batches.digests import SourceFile
from framequeue.dispatcher.batches.inventory import Inventory, Written
from framequeue.inputs.sources import Sources, as_owner
from framequeue.schema.errors import JobError

LOOKUPS = 16


class Reuse(NamedTuple):
    input: SourceFile
    donor: Written
    moves: bool = False  # The donor has gone, so it does not keep its rows.


class Reuser:
    def __init__(self, inventory: Inventory, sources: Sources, *, owner: bool) -> None:
        self._inventory = inventory
        self._sources = sources
        self._owner = owner

    def split(self, inputs: list[SourceFile]) -> tuple[list[Reuse], list[SourceFile]]:
        """Those that need no computing, which the inventory now counts as done, and the rest."""
        if not self._inventory.inputs_before:
            return [], inputs
        reuses, elsewhere, rest = [], [], []
        for given in inputs:
            own = self._inventory.written(given.uri)
            if own and (own.version == given.version or (own.digest and own.digest == given.digest)):
                reuses.append(Reuse(given, own))
            elif given.digest and (twin := self._inventory.twin(given.digest)):
                elsewhere.append(Reuse(given, twin))
            else:
                rest.append(given)
        reuses += self._moved_where_possible(elsewhere)
        for reuse in reuses:
            self._inventory.end_as_reused(reuse.input, reuse.donor)
        return reuses, rest

    def _moved_where_possible(self, copies: list[Reuse]) -> list[Reuse]:
        """Not being listed is no proof that an input has gone: an output may hold rows of other sources."""
        settled = []
        with ThreadPoolExecutor(LOOKUPS) as pool:
            while copies:
                twins = [self._inventory.next_missing_twin(str(copy.input.digest)) for copy in copies]
                trials, copies = zip(copies, twins, pool.map(self._has_gone, twins), strict=True), []
                for copy, twin, has_gone in trials:
                    if twin is None:
                        settled.append(copy)
                    elif has_gone:
                        self._inventory.note_move(twin)
                        settled.append(Reuse(copy.input, twin, moves=True))
                    else:
                        copies.append(copy)
        return settled

    def _has_gone(self, twin: Written | None) -> bool:
        try:
            if twin:
                self._sources.check(twin.uri, owner=self._owner)
                self._sources.describe(as_owner(twin.uri, self._owner))
        except JobError as error:
            return error.code == "input_not_found"
        return False
