"""How many workers a queue wants."""

import math
from statistics import mean

from framequeue.schema.workers import WorkerInfo

CLEAR_WITHIN_SECONDS = 60


def workers_wanted(jobs: int, workers: list[WorkerInfo], batch_size: int) -> int:
    """Enough to end that many jobs within a minute. Until a worker has shown its pace, each is good for one batch."""
    capacities = [worker.capacity for worker in workers if worker.capacity is not None]
    each = mean(capacities) * CLEAR_WITHIN_SECONDS if capacities else batch_size
    return math.ceil(jobs / max(1, each))
