"""The metrics of the whole service, read from Redis at each scrape."""

from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from framequeue.schema.workers import Hardware, QueueInfo, WorkerInfo, WorkerState
from framequeue.state.fleet import OutcomeCount, Overview, RunningBatch, Totals
from framequeue.state.webhooks import Backlog
from framequeue.tasks.routing import Router
from framequeue.tasks.scaling import workers_wanted

Labels = dict[str, str]
STEP_SIZE_BOUNDS = [str(2.0**power) for power in range(8)] + ["+Inf"]


def _family(kind: Literal["gauge", "counter"], name: str, about: str, rows: Iterable[tuple[Labels, float]]) -> Metric:
    family = Metric(f"framequeue_{name}", about, kind)
    for labels, value in rows:
        family.add_sample(family.name + ("_total" if kind == "counter" else ""), labels, value)
    return family


def _of(worker: WorkerInfo, **more: str) -> Labels:
    return {"model": worker.model, "worker": worker.id, **more}


class Metrics(Collector):
    def __init__(self, router: Router, overview: Overview, totals: Totals, webhooks: Backlog) -> None:
        self._overview = overview
        self._totals = totals
        self._webhooks = webhooks
        self._router = router
        self._models = [model.name for model in router.models()]

    def collect(self) -> Iterator[Metric]:
        overview, ended, batches = self._overview, self._totals.ended, self._totals.batches
        yield from self._queues(overview.queues, ended)
        yield from self._worker_counts(overview, batches)
        yield from _workers(overview.workers)
        yield from _batches(batches)
        yield from _webhooks(self._webhooks)

    def _queues(self, queues: list[QueueInfo], ended: list[OutcomeCount]) -> Iterator[Metric]:
        # Every model has its series from the start, so that its first job shows as a change.
        unused = set(self._models) - {queue.model for queue in queues if not queue.hardware}
        queues = queues + [QueueInfo(model=model, hardware=None, queued=0, age=0, live_age=0) for model in unused]
        rows = [({"model": x.model} | ({"hardware": x.hardware} if x.hardware else {}), x) for x in queues]
        yield _family("gauge", "queued_jobs", "Jobs that wait for a worker", ((by, x.queued) for by, x in rows))
        yield _family("gauge", "queue_age_seconds", "Age of the oldest queued job", ((by, x.age) for by, x in rows))
        live = ((by, x.live_age) for by, x in rows)
        yield _family("gauge", "live_queue_age_seconds", "Age of the oldest queued live job", live)
        counts = {(model, status, ""): 0 for model in self._models for status in ("succeeded", "expired")}
        counts |= {(x.model, x.status, x.code): x.jobs for x in ended}
        outcomes = ((dict(zip(("model", "status", "code"), by, strict=True)), jobs) for by, jobs in counts.items())
        yield _family("counter", "jobs", "Jobs that have ended", outcomes)

    def _worker_counts(self, overview: Overview, batches: list[RunningBatch]) -> Iterator[Metric]:
        present, wanted = [], []
        for model in self._models:
            for hardware in get_args(Hardware):
                labels = {"model": model, "hardware": hardware}
                workers = [worker for worker in overview.workers if worker.serves(model, hardware)]
                jobs = sum(x.queued for x in overview.queues if x.model == model and x.hardware in (None, hardware))
                jobs += sum(worker.running for worker in workers if worker.state != "stopping")
                count = workers_wanted(jobs, workers, self._router.entry(model).batch_size)
                servable = (x for x in batches if x.model == model and x.hardware in (None, hardware))
                deadlines = sum(batch.progress.workers_needed or 0 for batch in servable)
                wanted.append((labels, max(count, deadlines)))
                present += [(labels | {"state": x}, sum(y.state == x for y in workers)) for x in get_args(WorkerState)]
        yield _family("gauge", "workers", "Workers, by state", present)
        yield _family(
            "gauge", "workers_wanted", "Workers that the model needs if it runs on this hardware alone", wanted
        )


def _workers(workers: list[WorkerInfo]) -> Iterator[Metric]:
    items = ((_of(x, modality=kind), count) for x in workers for kind, count in x.items.items())
    stages = ((_of(x, stage=stage), seconds) for x in workers for stage, seconds in x.stages.items())
    busy = ((_of(x, device=x.device), x.busy) for x in workers)
    yield _family("gauge", "running_jobs", "Jobs that a worker has claimed", ((_of(x), x.running) for x in workers))
    yield _family("gauge", "device_busy_ratio", "The share of the last 10 s spent in the model", busy)
    yield _family("counter", "items", "Inputs processed", items)
    yield _family("counter", "batches", "Steps of the model", ((_of(x), x.batches) for x in workers))
    yield _family("counter", "inference_seconds", "Time in the model", ((_of(x), x.model_seconds) for x in workers))
    yield _family("counter", "worker_jobs", "Jobs that a worker has ended", ((_of(x), x.jobs) for x in workers))
    yield _family("counter", "stage_seconds", "Time that a worker's ended jobs spent in each stage", stages)
    sizes = HistogramMetricFamily(
        "framequeue_batch_size", "Pictures, frames and texts in one step of the model", labels=["model", "worker"]
    )
    for worker in workers:
        counts = worker.batch_sizes
        buckets = [(x, sum(counts[size] for size in counts if size <= float(x))) for x in STEP_SIZE_BOUNDS]
        sizes.add_metric([worker.model, worker.id], buckets, worker.places)
    yield sizes


def _batches(batches: list[RunningBatch]) -> Iterator[Metric]:
    figures = {
        "bulk_runs": ("Batches that are running", len(batches)),
        "bulk_runs_at_risk": (
            "Running batches that may miss their finish_by",
            sum(x.progress.at_risk for x in batches),
        ),
        "bulk_pending_inputs": (
            "Inputs of running batches that have no outcome yet",
            sum(x.progress.pending for x in batches),
        ),
        "bulk_untended_seconds": (
            "The longest time that a running batch has been without a dispatcher",
            max((x.untended_seconds for x in batches), default=0),
        ),
    }
    for name, (about, value) in figures.items():
        yield _family("gauge", name, about, [({}, value)])


def _webhooks(backlog: Backlog) -> Iterator[Metric]:
    yield _family("gauge", "webhooks_waiting", "Deliveries that have yet to succeed", [({}, backlog.waiting)])
    yield _family(
        "gauge", "webhook_lag_seconds", "How long the most overdue delivery has been due", [({}, backlog.lag_seconds)]
    )
    tries = (({"outcome": outcome}, count) for outcome, count in backlog.tries.items())
    yield _family("counter", "webhook_tries", "Tries at a delivery", tries)
