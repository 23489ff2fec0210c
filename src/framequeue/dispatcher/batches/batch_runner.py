"""Runs one batch to its end or a pause: keeps its lease, and decides what each fault means."""

import logging
import sqlite3
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from framequeue.dispatcher.batches.context import Context
from framequeue.dispatcher.batches.forecast import Forecaster
from framequeue.dispatcher.batches.inventory import Refusal
from framequeue.dispatcher.batches.job_window import forget_all
from framequeue.dispatcher.batches.run import dry_run, run
from framequeue.dispatcher.thumbnails import Thumbnails
from framequeue.models import Params
from framequeue.outputs.manifest import read_manifest
from framequeue.schema.addresses import without_secrets_in
from framequeue.schema.batch import BatchStatus, Progress, Tally
from framequeue.schema.errors import JobError, TransientError
from framequeue.schema.workers import why_waiting
from framequeue.settings import Settings
from framequeue.state import batches
from framequeue.state.batches import Lease, LeaseLost
from framequeue.state.errors import RedisError
from framequeue.storage.driver import StoreUnavailable
from framequeue.tasks.batches import find_recipe
from framequeue.tasks.queue import Queue
from framequeue.tasks.routing import Router
from framequeue.threads import in_background

log = logging.getLogger(__name__)

MAX_TRIES = 8
STORE_WAIT = 8  # Between looks at a store that is away, in units of `retry_seconds`.
FORGIVEN_AFTER_SECONDS = 120
# Nothing that an operator could mend would let the same request go on. Any other fault pauses the batch.
FATAL = ("invalid_input", "no_inputs", "output_busy", "output_differs", "output_unsafe", "newer_format")


@dataclass(eq=False)
class BatchRunner:
    """A run keeps nothing that the output and Redis lack, so the answer to a transient fault is a new run."""

    _settings: Settings
    _queue: Queue
    _router: Router
    _thumbnails: Thumbnails
    _lease: Lease
    _stopping: threading.Event

    def __post_init__(self) -> None:
        self._reporting = threading.Lock()

    def run(self) -> None:
        """Never raises. If it gives up, its lease lapses and a dispatcher takes the batch again."""
        done = threading.Event()
        try:
            if (record := self._queue.state.run(batches.get(self._lease.id))) is None:
                return
            log.info("%s: taken", self._lease.id)
            tally = Tally.model_validate(record.batch.model_dump())
            shared = (self._settings, self._queue, self._thumbnails, self._lease, record, self._stopping)
            self._context = Context(*shared, Forecaster(record.batch), tally)
            in_background(self._report_until, done)
            self._release(*self._run_with_retries())
        except LeaseLost:
            log.warning("%s: no longer this dispatcher's", self._lease.id)
        except (RedisError, JobError) as error:
            log.warning("%s: left for its lease to lapse: %s", self._lease.id, error)
        except Exception:
            log.exception("%s: left for its lease to lapse", self._lease.id)
        finally:
            done.set()

    def _run_with_retries(self) -> tuple[BatchStatus, JobError | None]:
        context, tries = self._context, 0
        while True:
            began = time.monotonic()
            try:
                self._lease.check()
                if not context.going:
                    return self._lease.status, None
                return (dry_run if context.record.batch.dry_run else run)(context, self._params()), None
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
            if isinstance(fault, StoreUnavailable):  # However long that takes, and it uses up no try.
                tries = 0
                self._wait_out(fault, self._settings.retry_seconds * STORE_WAIT)
            elif isinstance(fault, TransientError) and tries < MAX_TRIES:
                self._wait_out(fault, self._settings.retry_seconds * 2 ** (tries - 1))
            elif fault.code in FATAL or isinstance(fault, Refusal) or context.record.batch.dry_run:
                return "failed", fault
            else:
                self._lease.pause(fault)

    def _wait_out(self, fault: JobError, seconds: float) -> None:
        self._context.setback = without_secrets_in(fault.message)
        until = time.monotonic() + seconds
        while self._context.going and (left := until - time.monotonic()) > 0:
            self._stopping.wait(min(left, self._queue.tick_seconds))
            self._lease.check()

    def _params(self) -> Params:
        plan = self._context.record.plan
        recipe, params = find_recipe(self._router, plan.request, plan.recipe)
        if differences := plan.recipe.differences(recipe, plan.request.params):
            message = f"it began with {'; '.join(differences)} as the dispatcher's catalog has now"
            raise JobError("catalog_changed", message)
        return params

    def _release(self, ending: BatchStatus, fault: JobError | None) -> None:
        if ending not in ("running", "paused"):
            forget_all(self._context)
        if ending != "running":
            self._update_manifest_status(ending)
        self._context.setback = None
        self._report(moving=ending == "running")
        self._lease.release(ending, fault)
        log.info("%s: %s", self._lease.id, "handed back" if ending == "running" else ending)

    def _update_manifest_status(self, ending: BatchStatus) -> None:
        """For a batch that stopped with no run to close its output."""
        with suppress(JobError):
            location = self._context.open_output()
            manifest, version = read_manifest(location)
            if manifest and manifest.batch == self._lease.id and manifest.status != ending:
                manifest.status = ending
                manifest.save(location, version)

    def _report_until(self, done: threading.Event) -> None:
        while not done.wait(self._queue.tick_seconds / 2):
            try:
                self._report(moving=True)
            except LeaseLost:
                return
            except RedisError:
                continue
            except Exception:
                log.exception("%s: could not renew its lease", self._lease.id)

    def _report(self, *, moving: bool) -> None:
        context = self._context
        batch = context.record.batch
        with self._reporting:
            workers = context.workers()
            forecast = context.forecaster.forecast(context.tally, workers, moving=moving)
            has_work = context.tally.pending and context.forecaster.moving
            waiting = why_waiting(batch.model, workers, batch.hardware) if has_work else None
            if context.setback:
                waiting = f"it will be tried again after a fault: {context.setback}"
            self._lease.renew(
                Progress(**dict(context.tally), **dict(forecast), effort=context.forecaster.effort, waiting=waiting)
            )


def _as_job_error(error: Exception) -> JobError:
    if isinstance(error, JobError):
        return error
    if isinstance(error, OSError | sqlite3.OperationalError):
        return TransientError("dispatcher_error", f"the dispatcher's temporary files failed: {error}")
    log.error("a batch failed in the dispatcher", exc_info=error)
    return JobError("dispatcher_error", f"the dispatcher failed with {error!r}; its log has more")
