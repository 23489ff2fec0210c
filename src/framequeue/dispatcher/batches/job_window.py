"""The inputs of a batch that are with the workers, as jobs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from framequeue.dispatcher.batches.context import Context
from framequeue.dispatcher.batches.digests import SourceFile
from framequeue.inputs.sources import as_owner
from framequeue.models import Params
from framequeue.schema.addresses import scheme
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.recipe import Recipe
from framequeue.state.batches import EndedItem
from framequeue.state.jobs import as_job_error
from framequeue.storage.driver import StoreUnavailable
from framequeue.tasks.batches import new_item, readable_url

AT_ONCE = 256  # Redis does nothing else meanwhile.
MAX_READS = 5


class EndedInput(NamedTuple):
    item: str
    input: SourceFile
    outcome: bytes
    error: JobError | None
    started: float  # On Redis's clock.
    finished: float


def forget(context: Context, items: list[str]) -> None:
    for start in range(0, len(items), AT_ONCE):
        for key in context.lease.forget(items[start : start + AT_ONCE]):
            with suppress(JobError):
                context.queue.blobs.delete(key)


def forget_all(context: Context) -> None:
    while items := context.lease.remaining_items(2 * AT_ONCE):
        forget(context, items)


class JobWindow:
    def __init__(self, context: Context, params: Params, recipe: Recipe | None = None) -> None:
        """With the output's `recipe`, only workers that run that very model may serve the batch."""
        self._context = context
        self._recipe = recipe
        self._plan = context.record.plan
        self._params = params
        self.in_flight: dict[str, SourceFile] = {}
        self.more_ended = False
        context.forecaster.begin_run()

    @property
    def room(self) -> int:
        """Zero while there is little, since each feeding costs a sync."""
        size = self._context.settings.batch_window
        room = size - len(self.in_flight)
        return room if room >= size // 8 else 0

    def feed(self, inputs: list[SourceFile]) -> None:
        lease, request = self._context.lease, self._plan.request
        # Each default that has ever changed is spelled out, so that no release of a worker can take another.
        params = self._params.model_dump(mode="json", include=set(self._params.earlier_defaults)) | request.params
        for start in range(0, len(inputs), AT_ONCE):
            items = []
            for given in inputs[start : start + AT_ONCE]:
                url = readable_url(given.secret_url or given.uri, given.version, self._plan.owner)
                items.append(new_item(lease.id, url, given.version, params, self._params))
                self.in_flight[items[-1].id] = given
            self._context.queue.wake(lease.feed(request.task, items))

    def collect(self) -> Iterator[EndedInput]:
        """Results are read one by one, since a long video's may be many megabytes."""
        items = self._context.lease.collect(AT_ONCE)
        self.more_ended = len(items) == AT_ONCE
        if items and self._recipe:
            self._check_workers(self._recipe)
        for item in items:
            # An unknown one is an earlier dispatcher's, and comes again when it is fed.
            if (given := self.in_flight.pop(item.id, None)) and (ended := self._ended(item, given)):
                yield ended

    def _check_workers(self, recipe: Recipe) -> None:
        """A worker runs what it loaded, whatever is on disk by now. Its results must not outlive this check."""
        for worker in self._context.workers():
            is_loaded = worker.weights and worker.state != "failed"
            marks = {"code": worker.facts.get("code"), "weight files": worker.weights}
            if is_loaded and (differing := recipe.admit(marks)):
                forget_all(self._context)
                message = f"the worker {worker.id} has other {differing} than this output's rows are made with"
                advice = "restart it if they were edited while it ran, or else put them back or use --overwrite"
                raise TransientError("model_changed", f"{message}; {advice}")

    def _ended(self, item: EndedItem, given: SourceFile) -> EndedInput | None:
        """None if the input has changed, and is being read again."""
        id, error = item.id, None
        finished = item.finished / 1e6
        self._context.forecaster.note(finished, item.timings)
        if item.status != "succeeded":
            error = self._context.blame_store(as_job_error(item.error))
            if isinstance(error, StoreUnavailable):
                raise error  # The next run feeds it again.
        # S3 refuses to give another version than the one asked for; a file has to be looked at again.
        if scheme(given.uri) == "file" or (error and error.code == "input_changed"):
            with suppress(JobError):
                version, _ = self._context.queue.sources.describe(
                    as_owner(given.secret_url or given.uri, self._plan.owner)
                )
                if version != given.version and given.reads < MAX_READS:
                    forget(self._context, [id])
                    self.feed([given._replace(version=version, digest=None, reads=given.reads + 1)])
                    return None
                if version != given.version:
                    error = JobError("input_changed", f"it changed each of the {MAX_READS} times that it was read")
        try:
            outcome = self._context.queue.blobs.read(item.pointer) if item.pointer and not error else item.outcome
        except TransientError:
            raise
        except JobError as lost:  # Or every resume would meet the same missing file.
            outcome, error = b"", lost
        return EndedInput(id, given, outcome, error, item.started / 1e6 or finished, finished)
