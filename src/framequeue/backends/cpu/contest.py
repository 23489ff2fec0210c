"""Which of two engines is the faster, on a machine whose speed varies from moment to moment."""

import hashlib
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

MOST_ROUNDS, MOST_DISTURBED = 12, 2
# These are logarithms of speed ratios.
WORTHWHILE = math.log(1.03)  # What a challenger must surely gain, to win.
NEGLIGIBLE = math.log(1.08)  # What it may possibly gain, and still lose.
LUCK = math.log(1.5)  # The most by which one undisturbed round misleads.

QUIET_SHARE, LISTENING_SECONDS = 0.85, 0.06

Work = Callable[[], object]


def is_quiet(threads: int) -> bool:
    """Whether so many threads each get a core to themselves just now."""
    block = bytes(2**20)

    def share(_: int) -> float:
        began, used = time.perf_counter(), time.thread_time()
        while time.perf_counter() - began < LISTENING_SECONDS:
            hashlib.sha256(block)  # It releases the interpreter's lock.
        return (time.thread_time() - used) / (time.perf_counter() - began)

    with ThreadPoolExecutor(threads) as pool:
        return statistics.fmean(pool.map(share, range(threads))) > QUIET_SHARE


def _seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def verdict(gains: list[float]) -> bool | None:
    """Whether the challenger wins, from its gain in each round. None while the noise could hide the answer."""
    mean, rounds = statistics.fmean(gains), len(gains)
    noise = LUCK / rounds if rounds < 3 else 3 * statistics.stdev(gains) / math.sqrt(rounds)
    if mean - noise > WORTHWHILE:
        return True
    return False if mean + noise < NEGLIGIBLE else None


def outruns(challenger: Work, holder: Work, quiet: Callable[[], bool]) -> bool | None:
    """They take turns, so that both meet the same conditions. None if the machine is too busy or too noisy to tell."""
    gains: list[float] = []
    disturbed = 0
    while len(gains) < MOST_ROUNDS and disturbed <= MOST_DISTURBED:
        if quiet():
            order = (holder, challenger) if len(gains) % 2 else (challenger, holder)
            seconds = {work: _seconds(work) for work in order}
            if quiet():
                gains.append(math.log(seconds[holder] / seconds[challenger]))
                if (wins := verdict(gains)) is not None:
                    return wins
                continue
        disturbed += 1
    return None
