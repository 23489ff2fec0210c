"""What `doctor` looks at. It starts nothing, and leaves nothing behind but the data folder."""

import difflib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from framequeue.catalog import BUILT_IN, Entry, load_catalog
from framequeue.cli.finding import Finding
from framequeue.client.connection import Connection, Location, given_location
from framequeue.client.local import running
from framequeue.schema.addresses import file_path, scheme
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.formatting import byte_size, duration
from framequeue.schema.job import new_id
from framequeue.schema.webhooks import DeliveryPage
from framequeue.schema.workers import ModelInfo, QueueInfo, WorkerInfo, why_waiting
from framequeue.settings import Settings

PREFIX = "FRAMEQUEUE_"
LITTLE_DISK_BYTES = 2 * 10**9
OVERDUE_SECONDS = 60
FULL_SHARE = 0.9


def examine(settings: Settings, out: str | None = None) -> Iterator[Finding]:
    """With a URL it is that service; with a Redis address, a host of a fleet; with neither, this machine's `serve`."""
    yield from _variables()
    in_fleet = "redis_url" in settings.model_fields_set
    if in_fleet or not settings.url:
        yield from _host(settings, in_fleet)
    if out:
        from framequeue.cli.doctor_s3 import examine_output

        yield from examine_output(settings, out)
    if settings.url:
        yield from _service(given_location(settings.url), settings)
    elif not in_fleet and (notice := running(settings.data)):
        yield from _service(notice.location, settings)
    elif not in_fleet:
        yield Finding("ok", "workers", "no service is running; `framequeue serve` or the first job starts one")


def _variables() -> Iterator[Finding]:
    known = [PREFIX + name.upper() for name in Settings.model_fields]
    for name in sorted(x for x in os.environ if x.upper().startswith(PREFIX) and x.upper() not in known):
        likely = difflib.get_close_matches(name.upper(), known, 1, 0.85)
        advice = f"did you mean {likely[0]}?" if likely else "unset it"
        yield Finding("note", "settings", f"{name} is not a setting, and has no effect", advice)


def _host(settings: Settings, in_fleet: bool) -> Iterator[Finding]:
    needed = ["celery"] if in_fleet else ["celery", "fastapi", "torch", "av"]
    if missing := [name for name in needed if not find_spec(name)]:
        advice = "install framequeue with its [all] extra or its role's, or name a service in FRAMEQUEUE_URL"
        yield Finding("fault", "install", f"this install lacks {', '.join(missing)}", advice)
        return
    yield from _redis(settings) if in_fleet else _own_redis(settings)
    yield from _storage(settings)
    try:
        from framequeue.tasks.routing import Router

        Router(catalog := load_catalog(settings.catalog))
    except SetupError as error:
        yield Finding("fault", "models", str(error), "mend the catalog that FRAMEQUEUE_CATALOG names")
        return
    if find_spec("torch"):
        yield from _devices(list(catalog.values()))
        yield from (_model(entry) for entry in catalog.values())


def _own_redis(settings: Settings) -> Iterator[Finding]:
    from framequeue.local.valkey import FAILURE
    from framequeue.local.valkey_log import zero_tails

    folder = settings.data / "valkey"
    for file, count in zero_tails(folder).items():
        text = f"{file} ends in {count:,} zeros, as after a power cut"
        yield Finding("note", "redis", text, "`framequeue serve` cuts them off at its start, and keeps a copy")
    if (folder / FAILURE).exists():
        advice = f"mend that, and start `framequeue serve`; copy {folder} before you repair its log"
        yield Finding("fault", "redis", (folder / FAILURE).read_text(errors="replace"), advice)
    installed = (str(x) for x in settings.cache.glob("programs/valkey-server-*/bin/valkey-server"))
    if program := shutil.which("valkey-server") or shutil.which("redis-server") or next(installed, None):
        yield Finding("ok", "redis", f"`serve` runs its own, with {program}")
    else:
        advice = "with no way to conda-forge, put valkey-server or redis-server on PATH"
        yield Finding("note", "redis", "the first start will download Valkey from conda-forge", advice)


def _redis(settings: Settings) -> Iterator[Finding]:
    from framequeue.state import fleet, webhooks
    from framequeue.state.connection import State
    from framequeue.state.errors import RedisError, UnsafeRedis

    try:
        state = State(settings)
        overview, (used, limit) = state.run(fleet.overview()), state.memory()
        lag = state.run(webhooks.backlog()).lag_seconds
    except UnsafeRedis as error:
        yield Finding("fault", "redis", *str(error).split("; ", 1))
        return
    except (RedisError, ValueError) as error:
        yield Finding("fault", "redis", str(error), "start it, or mend the address or password in FRAMEQUEUE_REDIS_URL")
        return
    if limit and used > FULL_SHARE * limit:
        advice = "raise its maxmemory, or shorten FRAMEQUEUE_RETENTION_SECONDS"
        yield Finding("fault", "redis", f"it uses {byte_size(used)} of {byte_size(limit)}", advice)
    else:
        yield Finding("ok", "redis", f"it answers, and uses {byte_size(used)}")
    if settings.redis_may_forget and not state.has_second_copy():
        advice = "set `appendonly yes`, or give it a replica with automatic failover"
        yield Finding("note", "redis", "it has no log and no replica, so a restart loses all jobs and keys", advice)
    if not settings.url:
        yield from _workers(overview.workers, overview.queues, starts_workers=False)
        yield from _webhooks(lag)


def _storage(settings: Settings) -> Iterator[Finding]:
    from framequeue.storage.blobs import Blobs

    try:
        blobs, key = Blobs(settings), f"inputs/{new_id()}.0"
        if exists := blobs.set_up(is_new=False):
            blobs.put(key, b"doctor")
            blobs.open(key).close()
            blobs.delete(key)
        else:  # It may be an empty mount point, so only try whether a store could be made.
            root = file_path(blobs.url)
            tempfile.TemporaryFile(dir=next(x for x in (root, *root.parents) if x.exists())).close()
    except (JobError, SetupError, OSError, ValueError) as error:
        advice = "choose a folder that you may write to, in FRAMEQUEUE_DATA or FRAMEQUEUE_STORAGE_URL"
        if scheme(settings.storage_url or "") == "s3":
            advice = "make the bucket; check its policy, and FRAMEQUEUE_S3_ENDPOINT_URL, _ACCESS_KEY and _SECRET_KEY"
        yield Finding("fault", "storage", str(error), advice)
        return
    if not exists:
        advice = "the first start makes it; if there has been one, mount it"
        yield Finding("note", "storage", f"{blobs.url} has no store yet", advice)
    elif scheme(blobs.url) == "file" and (free := shutil.disk_usage(file_path(blobs.url)).free) < LITTLE_DISK_BYTES:
        yield Finding("note", "storage", f"{blobs.url} has {byte_size(free)} free", "make room, or move the store")
    else:
        yield Finding("ok", "storage", f"{blobs.url} can be written, read and cleared")
    if scheme(blobs.url) == "s3":
        from framequeue.cli.doctor_s3 import examine_store

        yield from examine_store(settings)
    for folder in settings.allow:
        if not folder.is_dir():
            yield Finding("fault", "storage", f"there is no folder {folder}", "mount it, or mend FRAMEQUEUE_ALLOW")


def _devices(entries: list[Entry]) -> Iterator[Finding]:
    from framequeue.backends.devices import each_device

    for device in dict.fromkeys(x for entry in entries for x in (entry.device, entry.second_device) if x):
        try:
            yield Finding("ok", "devices", f"found {', '.join(each_device(device))}")
        except SetupError as error:
            users = ", ".join(entry.name for entry in entries if device in (entry.device, entry.second_device))
            yield Finding("fault", "devices", str(error), f"mend its driver, or give {users} another in the catalog")
    if Path("/dev/nvidiactl").exists() and all(entry.device == "cpu" for entry in entries):
        advice = 'set device = "cuda" in the catalog, or run `framequeue worker --device cuda`'
        yield Finding("note", "devices", "this host has an NVIDIA driver, and every model is on the CPU", advice)


def _model(entry: Entry) -> Finding:
    from huggingface_hub import try_to_load_from_cache

    from framequeue.backends.cpu.machine import free_memory

    # Nobody need use a built-in model that is not a default.
    level: Literal["note", "fault"] = "fault" if entry.default_for or entry.home != BUILT_IN.parent else "note"
    source = entry.source
    if source and Path(source).is_absolute() and not Path(source).is_dir():
        return Finding(level, "models", f"{entry.name}: there is no folder {source}", "mend its `source`")
    if entry.device == "cpu" and entry.memory_gb > (free := free_memory() / 1e9):
        text = f"{entry.name} needs {entry.memory_gb:g} GB of memory to load, and {free:.1f} GB is free"
        return Finding("note", "models", text, "unless it is loaded already, free some, or use a smaller model")
    if not source or Path(source).is_absolute():
        return Finding("ok", "models", f"{entry.name} needs no download")
    try:
        cached = try_to_load_from_cache(source, "config.json", revision=entry.revision)
    except ValueError:
        return Finding(level, "models", f"{entry.name}: {source} is no folder or hub name", "mend its `source`")
    state = "is in the Hugging Face cache" if isinstance(cached, str) else f"will download {source} at its first job"
    return Finding("ok", "models", f"{entry.name} {state}")


def _service(location: Location, settings: Settings) -> Iterator[Finding]:
    with closing(Connection(lambda: location, settings.key, patient=False)) as service:
        try:
            service.request("GET", "/readyz")
            yield Finding("ok", "service", f"{location.url} answers, and so do its Redis and its store")
        except SetupError as error:
            yield Finding("fault", "service", *str(error).split("; ", 1))
            return
        except JobError as error:
            yield Finding("fault", "service", error.message, "run `framequeue doctor` on its host, with its settings")
        try:
            models = [ModelInfo(**model) for model in service.request("GET", "/v1/models").json()["models"]]
            batches = service.request("GET", "/v1/batches").json()["batches"]
            pending = DeliveryPage(**service.request("GET", "/v1/webhooks/deliveries?status=pending").json())
        except (JobError, SetupError) as error:
            text, _, advice = str(error).partition("; ")
            yield Finding("fault", "service", text, advice)
            return
    workers, queues = [x for m in models for x in m.workers], [x for m in models for x in m.queues]
    yield from _workers(workers, queues, starts_workers=bool(location.owner_token))
    for batch in batches:
        if batch["status"] == "running" and "dispatcher" in (batch["waiting"] or ""):
            yield Finding("fault", "workers", f"{batch['id']} has no dispatcher", "start `framequeue dispatcher`")
        elif batch["status"] == "paused" and batch["error"]:
            text = f"{batch['id']} has paused itself: {batch['error']['message']}"
            yield Finding("fault", "batches", text, f"mend that, and run `framequeue resume {batch['id']}`")
    due = [x.next_try_at for x in pending.deliveries if x.next_try_at]
    yield from _webhooks((datetime.now(UTC) - min(due)).total_seconds() if due else 0)
    if failing := sum(bool(x.tries) for x in pending.deliveries):
        advice = "`framequeue webhooks list` shows what their receivers answer"
        yield Finding("note", "webhooks", f"{failing} recent deliveries have failed, and will be tried again", advice)


def _workers(workers: list[WorkerInfo], queues: list[QueueInfo], *, starts_workers: bool) -> Iterator[Finding]:
    for worker in workers:
        named = f"{worker.model} on {worker.device} ({worker.id})"
        if worker.state in ("failed", "stalled"):
            advice = "its log has more; mend the cause, and start it again"
            yield Finding("fault", "workers", f"{named} has {worker.state}: {worker.detail}", advice)
        else:
            yield Finding("ok", "workers", f"{named} is {worker.state}")
    for queue in queues:
        has_no_worker = not any(worker.serves(queue.model, queue.hardware) for worker in workers)
        if queue.queued and has_no_worker and not (starts_workers and queue.age < OVERDUE_SECONDS):
            cause, _, advice = str(why_waiting(queue.model, workers, queue.hardware)).partition("; ")
            yield Finding("fault", "workers", f"{queue.queued:,} jobs wait, and {cause}", advice)
    if not workers:
        advice = "" if starts_workers else "start one with `framequeue worker --model NAME`"
        yield Finding("ok" if starts_workers else "note", "workers", "none is running yet", advice)


def _webhooks(lag_seconds: float) -> Iterator[Finding]:
    if lag_seconds > OVERDUE_SECONDS:
        text = f"a delivery has been due for {duration(lag_seconds)}"
        yield Finding("fault", "webhooks", text, "start `framequeue dispatcher`, which sends them")
