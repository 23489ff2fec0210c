"""Tries each engine on a module, for its speed and its agreement with fp32."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from framequeue.backends.agreement import Trial, compare, probed, timed
from framequeue.backends.base import Array, Build, Forward, Probe
from framequeue.backends.cpu.engines import ENGINES, CpuEngine, eager, export

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

EAGER = "torch-fp32"
ROWS_A_PASS = 4

Report = Callable[[str], None]


def _measure(forward: Forward, samples: Array) -> tuple[Array, float]:
    """All results, and the rate of the best pass: the others met a cold cache or a busy machine."""
    results, rates = [], []
    for start in range(0, len(samples), ROWS_A_PASS):
        rows, rate = timed(partial(forward, samples[start : start + ROWS_A_PASS]))
        results.append(rows)
        rates.append(rate)
    return np.concatenate(results), max(rates)


def tune(
    reference: Forward,
    engines: Iterable[CpuEngine],
    samples: Array,
    exported: Path,
    threads: int,
    report: Report,
) -> list[Trial]:
    """Leaves each engine's files in a folder of its name, beside `exported`."""
    report(f"measuring {EAGER}")
    expected, rate = _measure(reference, samples)
    trials = [Trial(engine=EAGER, rows_per_second=rate)]
    for engine in engines:
        report(f"measuring {engine.name}")
        try:
            engine.convert(exported, exported.with_name(engine.name))
            forward = engine.open(exported.with_name(engine.name), threads)
            alone = forward(samples[:1])
            results, rate = _measure(forward, samples)
        except OSError:
            raise  # A full disk must not be remembered as "this engine does not work".
        except Exception as error:
            log.warning("%s cannot run this module: %s", engine.name, error)
            continue
        trials.append(compare(engine.name, rate, results, alone, expected))
        del forward  # Or two engines' weights would be in memory at once.
    return trials


def tune_engines(build: Build, samples: Array, threads: int, scratch: Path, report: Report) -> list[Trial]:
    report("reading the weights")
    module = build()
    engines = [engine for engine in ENGINES.values() if engine.suits_machine()]
    report("exporting")
    (exported := scratch / "exported").mkdir()
    try:
        export(module, samples, exported)
    except RuntimeError as error:
        log.warning("the module stays in fp32, since it cannot be exported: %s", error.__cause__ or error)
        engines = []
    return tune(eager(module, threads), engines, samples, exported, threads, report)


def tune_layers(module: "torch.nn.Module", probe: Probe, first_alone: Probe | None, report: Report) -> list[Trial]:
    """Leaves the module as it was."""
    from framequeue.backends.cpu.layers import trying, worth_trying

    report(f"measuring {EAGER}")
    expected, rate = timed(probe)
    trials = [Trial(engine=EAGER, rows_per_second=rate)]
    for name in worth_trying():
        report(f"measuring {name}")
        try:
            with trying(module, name):
                trials.append(probed(name, probe, first_alone, expected))
        except (RuntimeError, AttributeError, TypeError) as error:
            log.warning("%s cannot run this module: %s", name, error)
    return trials
