"""Sees one batch through: keeps its lease, and decides what each fault means."""

import logging
import sqlite3
import threading
import time
from contextlib import suppress

from redis import RedisError

from framequeue.dispatcher.context import Context
from framequeue.dispatcher.inventory import Refusal
from framequeue.dispatcher.pace import Pace
from framequeue.dispatcher.run import rehearse, run
from framequeue.dispatcher.window import forget_all
from framequeue.jobs.batch import BatchStatus, Progress, Tally
from framequeue.jobs.errors import JobError, PassingError
from framequeue.jobs.wording import without_secrets_in
from framequeue.jobs.workers import why_waiting
from framequeue.models import Params
from framequeue.settings import Settings
from framequeue.store.batches import Lease, LeaseLost
from framequeue.store.blobs import StoreAway
from framequeue.store.outputs.manifest import read_manifest
from framequeue.tasks.batches import find_recipe
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router

log = logging.getLogger(__name__)

MAX_TRIES = 8
STORE_WAIT = 8  # Between looks at a store that is away, in units of `retry_seconds`.
FORGIVEN_AFTER_SECONDS = 120
# Nothing that an operator could mend would let the same request go on. Any other fault pauses the batch.
FATAL = ("invalid_input", "no_inputs", "output_busy", "output_differs", "newer_format")


class Keeper:
    """A run keeps nothing that the output and Redis lack, so the answer to a passing fault is a new run."""

    def __init__(
        self, settings: Settings, queue: Queue, router: Router, lease: Lease, stopping: threading.Event
    ) -> None:
        self._settings = settings
        self._queue = queue
        self._router = router
        self._lease = lease
        self._stopping = stopping
        self._reporting = threading.Lock()

    def run(self) -> None:
        done = threading.Event()
        try:
            if (record := self._queue.batches.get(self._lease.id)) is None:
                return
            log.info("%s: taken", self._lease.id)
            tally = Tally.model_validate(record.batch.model_dump())
            shared = (self._settings, self._queue, self._lease, record, self._stopping)
            self._context = Context(*shared, Pace(record.batch), tally)
            threading.Thread(target=self._report_until, args=[done], daemon=True).start()
            self._settle(*self._see_through())
        except LeaseLost:
            log.warning("%s: no longer this dispatcher's", self._lease.id)
        except (RedisError, JobError) as error:
            log.warning("%s: left for its lease to lapse: %s", self._lease.id, error)
        finally:
            done.set()

    def _see_through(self) -> tuple[BatchStatus, JobError | None]:
        context, tries = self._context, 0
        while True:
            began = time.monotonic()
            try:
                self._lease.check()
                if not context.going:
                    return self._lease.status, None
                return (rehearse if context.record.batch.dry_run else run)(context, self._params()), None
            except LeaseLost:
                raise
            except RedisError:
                if self._stopping.wait(self._queue.tick_seconds):
                    raise
                continue
            except Exception as error:
                fault = context.blame_store(_as_job_error(error))
            log.warning("%s: %s", self._lease.id, fault)
            tries = 1 if time.monotonic() - began > FORGIVEN_AFTER_SECONDS else tries + 1
            if isinstance(fault, StoreAway):  # However long that takes, and it uses up no try.
                tries = 0
                self._sit_out(fault, self._settings.retry_seconds * STORE_WAIT)
            elif isinstance(fault, PassingError) and tries < MAX_TRIES:
                self._sit_out(fault, self._settings.retry_seconds * 2 ** (tries - 1))
            elif fault.code in FATAL or isinstance(fault, Refusal) or context.record.batch.dry_run:
                return "failed", fault
            else:
                self._lease.pause(fault)

    def _sit_out(self, fault: JobError, seconds: float) -> None:
        self._context.setback = without_secrets_in(fault.message)
        until = time.monotonic() + seconds
        while self._context.going and (left := until - time.monotonic()) > 0:
            self._stopping.wait(min(left, self._queue.tick_seconds))
            self._lease.check()

    def _params(self) -> Params:
        plan = self._context.record.plan
        recipe, params = find_recipe(self._router, plan.request)
        if differences := plan.recipe.differences(recipe, plan.request.params):
            message = f"it began with {'; '.join(differences)} as the dispatcher's catalog has now"
            raise JobError("catalog_changed", message)
        return params

    def _settle(self, ending: BatchStatus, fault: JobError | None) -> None:
        if ending not in ("running", "paused"):
            forget_all(self._context)
        if ending != "running":
            self._mend_manifest(ending)
        self._context.setback = None
        self._report(moving=ending == "running")
        self._lease.settle(ending, fault)
        log.info("%s: %s", self._lease.id, "handed back" if ending == "running" else ending)

    def _mend_manifest(self, ending: BatchStatus) -> None:
        """For a batch that stopped with no run to close its output."""
        with suppress(JobError):
            place = self._context.open_output()
            manifest, version = read_manifest(place)
            if manifest and manifest.batch == self._lease.id and manifest.status != ending:
                manifest.status = ending
                manifest.save(place, version)

    def _report_until(self, done: threading.Event) -> None:
        with suppress(LeaseLost):
            while not done.wait(self._queue.tick_seconds / 2):
                with suppress(RedisError):
                    self._report(moving=True)

    def _report(self, *, moving: bool) -> None:
        context = self._context
        model = context.record.batch.model
        with self._reporting:
            workers = [worker for worker in self._queue.fleet.overview().workers if worker.model == model]
            forecast = context.pace.forecast(context.tally, workers, moving=moving)
            waiting = why_waiting(model, workers) if context.tally.pending and context.pace.moving else None
            if context.setback:
                waiting = f"it will be tried again after a fault: {context.setback}"
            self._lease.renew(
                Progress(**dict(context.tally), **dict(forecast), effort=context.pace.effort, waiting=waiting)
            )


def _as_job_error(error: Exception) -> JobError:
    if isinstance(error, JobError):
        return error
    if isinstance(error, OSError | sqlite3.OperationalError):
        return PassingError("dispatcher_error", f"the dispatcher's temporary files failed: {error}")
    log.error("a batch failed in the dispatcher", exc_info=error)
    return JobError("dispatcher_error", f"the dispatcher failed with {error!r}; its log has more")
