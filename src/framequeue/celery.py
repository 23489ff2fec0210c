"""A task for the user's own Celery app, which runs a job without holding one of that app's slots."""

import hashlib
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from celery import Celery, Task
from celery.exceptions import Reject
from celery.signals import task_revoked
from kombu import Exchange, Queue
from pydantic_core import to_json

from framequeue.client import Client, Input, JobError, SetupError
from framequeue.client.inputs import Source
from framequeue.client.results import Succeeded
from framequeue.schema.errors import TransientError, validated
from framequeue.schema.job import UNFINISHED

# Each pause is about a third of the wait so far.
FIRST_PAUSE_SECONDS, PAUSE_GROWTH, LONGEST_PAUSE_SECONDS = 0.25, 1.3, 30
# A process looks at one job in this long, however many wait, so the app's other tasks do not queue behind them.
LOOK_SPACING_SECONDS = 0.05
LONGEST_TURN_SECONDS = 900  # Well within the time after which Redis and SQS take a message for lost.
# Until there is a job, a service that does not answer may be a wrong address.
OUTAGE_PATIENCE_SECONDS = 600
CANCEL_SECONDS = 2  # A revoked task's job is canceled by the process that takes all of the worker's messages.
BUSY = ("too_many_jobs", "too_many_requests")
# Repeating a delivery does no harm, so each is acknowledged only once the next has been sent.
TASK_OPTIONS = {"acks_late": True, "reject_on_worker_lost": True, "max_retries": None, "autoretry_for": ()}


class _Pace:
    """When a waiting task is delivered again. Each process has its own."""

    def __init__(self) -> None:
        self._last_turn = 0.0

    def pause(self, deliveries: int) -> float:
        now = time.monotonic()
        self._last_turn = min(max(self._last_turn + LOOK_SPACING_SECONDS, now), now + LONGEST_TURN_SECONDS)
        own = min(FIRST_PAUSE_SECONDS * PAUSE_GROWTH ** min(deliveries, 100), LONGEST_PAUSE_SECONDS)
        return max(own * random.uniform(0.8, 1), self._last_turn - now)


def register(
    app: Celery, url: str | None = None, key: str | None = None, *, name: str = "framequeue.run", **task_options: Any
) -> Task:
    """Gives `app` the task `run(input, task=..., **options)`, whose value is the job's `result`.

    `url` and `key` are those of `Client`, and only workers use them. `task_options` are Celery's, such as `queue`.
    """
    # By process, since a forked one must not share its parent's connections.
    clients = cache(lambda pid, patient: Client(url, key, patient=patient))
    pace = _Pace()

    def run(
        self: Task,
        input: Any = None,
        *,
        task: str,
        _job: str | None = None,
        _away_since: float | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Submits a job or looks at it, and has Celery deliver this task again until it has ended."""
        sources, request = _sources(input), self.request
        if request.called_directly or request.is_eager:  # There is no broker to wait in.
            client = clients(os.getpid(), patient=True)
            return Succeeded.of(client.wait(client.submit(task, *sources, **options))).result
        try:
            client = clients(os.getpid(), patient=False)
            if _job:
                job = client.job(_job)
            else:
                options.setdefault("idempotency_key", _idempotency_key(request.id, input, task, options))
                job = client.submit(task, *sources, **options)
        except (SetupError, TransientError) as fault:
            is_busy = isinstance(fault, JobError) and fault.code in BUSY
            since = None if _job or is_busy else _away_since or time.time()
            if since and time.time() - since > OUTAGE_PATIENCE_SECONDS:
                raise
            _come_back(self, pace, _job, fault, since)
        if job.status in UNFINISHED:
            _come_back(self, pace, job.id)
        return Succeeded.of(job).result

    def cancel_job(sender: Task, request: Any, **_: Any) -> None:
        if sender.app is app and sender.name == name and (job := request.kwargs.get("_job")):
            with suppress(JobError, SetupError):
                clients(os.getpid(), patient=False).request("POST", f"/v1/jobs/{job}/cancel", timeout=CANCEL_SECONDS)

    task_revoked.connect(cancel_job, weak=False)
    decorate: Callable[..., Task] = app.task(bind=True, shared=False, name=name, **TASK_OPTIONS | task_options)
    return decorate(run)


def _sources(given: Any) -> list[Source]:
    """From what a message can hold."""
    several = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [validated(Input, x, "input", code="invalid_input") if isinstance(x, dict) else x for x in several]


def _idempotency_key(task_id: str, *arguments: object) -> str:
    """The same for each delivery. The arguments count too, since an app may choose its ids and use one again."""
    return "celery-" + hashlib.sha256(to_json([task_id, arguments], bytes_mode="base64")).hexdigest()


def _come_back(
    task: Task, pace: _Pace, job: str | None, fault: Exception | None = None, away_since: float | None = None
) -> NoReturn:
    kwargs = task.request.kwargs | {"_job": job, "_away_since": away_since}
    try:
        raise task.retry(kwargs=kwargs, exc=fault, **_delayed(task, pace.pause(task.request.retries)))
    except Reject as unsent:  # The broker did not take the next delivery, and Celery would drop this one too.
        raise Reject(unsent.reason, requeue=True) from unsent


def _delayed(task: Task, seconds: float) -> dict[str, Any]:
    """The options that make the next delivery come later."""
    if task.app.connection_for_write().transport.driver_type != "amqp":
        return {"countdown": round(seconds, 2)}
    # A countdown is spent in a worker. RabbitMQ 4 sends that worker nothing more once a few tasks wait there, so the
    # message waits in a queue that nobody reads, and goes back to its own when it expires. Only the first message of
    # a queue can expire, so there is a queue for each power of two.
    exchange, routing_key = (task.request.delivery_info[name] or "" for name in ("exchange", "routing_key"))
    longest = 2 ** max(0, math.ceil(math.log2(seconds)))
    name = ".".join(filter(None, ["framequeue.waiting", exchange, routing_key, f"{longest}s"]))
    way_back = {"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": routing_key}
    queue = Queue(name, Exchange(""), name, message_ttl=longest, queue_arguments=way_back)
    return {"countdown": 0, "queue": queue, "exchange": "", "routing_key": name, "expiration": seconds}
