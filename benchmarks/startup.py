"""How soon `--help` answers: python -m benchmarks.startup"""

import resource
import statistics
import subprocess
import time

from framequeue.processes import python_command

RUNS = 11


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(arguments):
    started, spent = time.perf_counter(), processor_seconds()
    subprocess.run(python_command("framequeue", *arguments), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, processor_seconds() - spent


if __name__ == "__main__":
    for command in ("--help", "submit --help", "batch --help"):
        wall, processor = map(statistics.median, zip(*(measure(command.split()) for _ in range(RUNS)), strict=True))
        print(f"framequeue {command}: {1000 * wall:.0f} ms ({1000 * processor:.0f} ms of processor), median of {RUNS}")
