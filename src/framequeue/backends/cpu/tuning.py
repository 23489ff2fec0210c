"""Finds the engines that agree with fp32 on a module, and the fastest of those."""

import gc
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from framequeue.backends.agreement import Trial, compare, timed
from framequeue.backends.base import Array, Workload
from framequeue.backends.cpu import contest
from framequeue.backends.cpu.subjects import EAGER, Subject
from framequeue.processes import release_freed_memory

log = logging.getLogger(__name__)

MOST_CONTESTS = 5  # On a machine that is never quiet for long, the most promising engine then stays.
HOPELESS = 1.5  # An engine that takes so many times as long as another, undisturbed, is not timed again.

Report = Callable[[str], None]


class Tuning(BaseModel):
    trials: list[Trial]
    contenders: list[str]  # The faithful engines that may be the fastest, the most promising first.
    winner: str
    settled: bool = False  # Whether the winner was timed against the others, with a clear outcome.
    contests: int = 0
    notes: str = ""

    @property
    def is_open(self) -> bool:
        return not self.settled and self.contests < MOST_CONTESTS


class _Run(NamedTuple):
    results: Array
    first_alone: Array
    rate: float
    undisturbed: bool

    def is_hopeless_beside(self, other: "_Run") -> bool:
        return self.undisturbed and other.rate > HOPELESS * self.rate


def _opened(subject: Subject, engine: str, folder: Path) -> Workload:
    gc.collect()  # Earlier graphs and engines are full of cycles, and each has a copy of the weights.
    release_freed_memory()
    return subject.workload(engine, folder)


def _run(workload: Workload, threads: int) -> _Run:
    first_alone = workload.first_alone()
    began_quiet = contest.is_quiet(threads)
    results, rate = timed(workload.results)
    return _Run(results, first_alone, rate, began_quiet and contest.is_quiet(threads))


def qualify(subject: Subject, folder: Path, threads: int, report: Report) -> Tuning:
    """Leaves the engines' files in `folder`."""
    report(f"measuring {EAGER}")
    reference, runs = _run(subject.workload(EAGER, folder), threads), {}
    report("exporting")
    for engine in subject.prepare(folder):
        report(f"measuring {engine}")
        try:
            runs[engine] = _run(_opened(subject, engine, folder), threads)
        except OSError:
            raise  # A full disk must not be remembered as "this engine does not work".
        except Exception as error:
            log.warning("%s cannot run this module: %s", engine, error)
    trials = [compare(name, x.rate, x.results, x.first_alone, reference.results) for name, x in runs.items()]
    trials.append(Trial(engine=EAGER, rows_per_second=reference.rate))
    runs[EAGER] = reference
    faithful = {x.engine: runs[x.engine] for x in trials if x.faithful(subject.limits)}
    names = [name for name, run in faithful.items() if not any(map(run.is_hopeless_beside, faithful.values()))]
    return Tuning(trials=trials, contenders=names, winner=names[0], settled=len(names) == 1, notes=subject.notes)


def settle(tuning: Tuning, subject: Subject, folder: Path, threads: int, report: Report) -> Tuning:
    """Each engine challenges the best so far, so only two are in memory at once."""
    quiet = partial(contest.is_quiet, threads)
    if not (tuning.is_open and quiet()):
        return tuning

    def warmed(engine: str) -> Workload:
        report(f"timing {engine}")
        (workload := _opened(subject, engine, folder)).first_alone()
        return workload

    winner, settled = tuning.winner, True
    holder = warmed(winner)
    for engine in (engine for engine in tuning.contenders if engine != tuning.winner):
        challenger = warmed(engine)
        if wins := contest.outruns(challenger.mix, holder.mix, quiet):
            winner, holder = engine, challenger
        settled &= wins is not None
        del challenger
    return tuning.model_copy(update={"winner": winner, "settled": settled, "contests": tuning.contests + 1})
