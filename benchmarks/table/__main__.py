"""`make bench`: each task through each interface, beside the peers and the ceilings, as one Markdown table."""

import argparse
import compileall
import secrets
import tempfile
from pathlib import Path

import torch
import transformers

import framequeue
from benchmarks.queue import sync_milliseconds
from benchmarks.table import rows
from benchmarks.table.cutting import cutting
from benchmarks.table.drawing import drawing
from benchmarks.table.inputs import Inputs
from benchmarks.table.matching import matching
from benchmarks.table.overheads import queueing, starting
from benchmarks.table.sampling import sampling
from benchmarks.table.writing import writing
from framequeue.backends.cpu import machine

PARTS = {part.__name__: part for part in (matching, writing, drawing, sampling, cutting, queueing, starting)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--media", help="a folder of photos and short videos; without it, scenes are made up")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="by default, a new one")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(machine.cores())
    compileall.compile_dir(framequeue.__path__[0], quiet=1)  # As an install does, and a checkout may not have.

    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), options.seed, Path(options.media) if options.media else None)
        sync = sync_milliseconds(Path(folder))
        print(f"{machine.cores()} cores of {machine.processor()}; a sync takes {sync:.1f} ms; seed {options.seed}\n")
        print(rows.line(rows.HEAD), "|---" * len(rows.HEAD) + "|", sep="\n", flush=True)
        for name in options.only:
            for row in PARTS[name](inputs):
                print(rows.line(row.cells()), flush=True)


main()
