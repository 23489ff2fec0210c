"""The workers and the queues, as `fleet.lua` keeps them."""

from collections import Counter
from typing import NamedTuple

from framequeue.jobs.batch import Progress
from framequeue.jobs.workers import QueueInfo, WorkerInfo, hardware_of, queue_of
from framequeue.store.records import Records, microseconds


class Standing(NamedTuple):
    weights: str  # Those that may serve the worker's model.
    backlog: int  # Of the queues that the worker serves.


class Overview(NamedTuple):
    in_progress: int  # Running, or backing off.
    queues: list[QueueInfo]
    workers: list[WorkerInfo]
    batches: int  # That need a dispatcher.

    @property
    def backlogs(self) -> Counter[str]:
        """By model."""
        return sum((Counter({queue.model: queue.queued}) for queue in self.queues), Counter())


class Ended(NamedTuple):
    model: str
    status: str
    code: str  # Of a failure.
    jobs: int


class RunningBatch(NamedTuple):
    model: str
    progress: Progress
    untended_seconds: float


class Fleet:
    def __init__(self, records: Records, lease_seconds: float) -> None:
        self._records = records
        self._lease = microseconds(lease_seconds)

    def announce(self, worker: WorkerInfo, *, leaving: bool = False) -> Standing:
        """The first worker with weights decides which ones serve its model, for as long as any worker has them."""
        held = "" if leaving or worker.state == "failed" else worker.weights
        own, lasts = queue_of(worker.model, hardware_of(worker.device)), 0 if leaving else self._lease
        weights, backlog = self._records.run(
            "heartbeat", worker.id, worker.model_dump_json(), lasts, worker.model, own, held
        )
        return Standing(weights.decode(), backlog)

    def overview(self) -> Overview:
        in_progress, rows, workers, batches = self._records.run("survey")
        queues = []
        for name, backlog, *ages in sorted(rows):
            model, _, hardware = name.decode().partition("@")
            age, live_age = (max(0, x) / 1e6 for x in ages)
            queues.append(QueueInfo(model=model, hardware=hardware or None, queued=backlog, age=age, live_age=live_age))
        return Overview(in_progress, queues, [WorkerInfo.model_validate_json(info) for info in workers], batches)

    def tally(self) -> tuple[list[Ended], list[RunningBatch]]:
        counts, batches = self._records.run("tally")
        ended = []
        for name, count in zip(counts[::2], counts[1::2], strict=True):
            model, status, code = name.decode().split(" ")
            ended.append(Ended(model, status, code, int(count)))
        running = [
            RunningBatch(model.decode(), Progress.model_validate_json(progress), untended / 1e6)
            for model, progress, untended in batches
        ]
        return ended, running
