"""`framequeue serve`: runs the API, and keeps a Valkey, a dispatcher and the workers that are needed running."""

import ipaddress
import logging
import os
import secrets
import signal
import time
from contextlib import ExitStack, suppress

from framequeue.api.server import Server, address, listen
from framequeue.api.service import Service
from framequeue.client.local import Notice, setup_digest, withdraw
from framequeue.local.data_folder import lock_data_folder, publish
from framequeue.local.supervisor import Supervisor
from framequeue.local.valkey import Valkey
from framequeue.logs import show_logs
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from framequeue.state import batches, fleet, webhooks
from framequeue.state.errors import RedisError
from framequeue.threads import ThreadGroup, on_stop_signals

log = logging.getLogger(__name__)

BUSY_TICK_SECONDS, IDLE_TICK_SECONDS = 0.2, 2
INTAKE_SECONDS = 0.05  # For the request that ends a rest to queue its job, which may need a worker started.
RESTART_SECONDS = 2
LOOPBACK = [ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1")]


def serve(settings: Settings, host: str, port: int, models: list[str], *, on_demand: bool) -> None:
    show_logs(settings.log_format)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # While it starts, an interrupt is the way out.
    setup = setup_digest(settings)
    with ExitStack() as started:
        listener = started.enter_context(listen(host, port))
        started.enter_context(lock_data_folder(settings.data, on_demand=on_demand))
        valkey = Valkey(settings.data / "valkey", settings.cache)
        started.callback(valkey.stop)
        valkey.keep_running()

        settings = settings.model_copy(update={"redis_url": valkey.url, "allow_networks": [*settings.allow_networks]})
        owner_token = secrets.token_hex(16)
        service = Service(settings, models, owner_token)
        service.callers.load()
        if service.callers.keyless:  # Every caller is a program of this machine, and can reach its loopback anyway.
            settings.allow_networks.extend(LOOPBACK)
        state = service.queue.state
        for worker in state.run(fleet.overview()).workers:  # Left by a `serve` that was killed.
            state.run(fleet.announce(worker, leaving=True))
        state.run(batches.end_all_leases())
        supervisor = Supervisor(settings, state, [model.name for model in service.router.models()], models)
        started.callback(supervisor.stop)

        server = Server(service)
        idle_limit = settings.idle_exit_seconds if on_demand else None

        def stop(*_: object) -> None:
            server.should_exit = True
            service.activity.requested.set()

        on_stop_signals(stop)  # Before and after the server has them: an interrupt would break off the stop.
        threads = ThreadGroup(stop)
        started.callback(threads.start(_supervise, server, service, valkey, supervisor, idle_limit).join)
        started.callback(withdraw, settings.data)
        started.callback(stop)
        url = address(listener)
        notice = Notice(url=url, pid=os.getpid(), on_demand=on_demand, setup=setup, owner_token=owner_token)
        publish(settings.data, notice)
        log.info("listening on %s, with jobs kept in %s", url, settings.data)
        server.run([listener])
    threads.raise_fault()
    log.info("stopped")


def _supervise(
    server: Server, service: Service, valkey: Valkey, supervisor: Supervisor, idle_limit: float | None
) -> None:
    state, activity, was_keyless = service.queue.state, service.activity, service.callers.keyless
    while not server.should_exit:
        activity.requested.clear()
        busy = True
        try:
            valkey.keep_running()
        except (SetupError, OSError) as error:  # On a full disk it ends at its first write.
            log.warning("%s", error)
            time.sleep(RESTART_SECONDS)
        if was_keyless and not service.callers.keyless:
            log.info("there are keys now, so the roles start again without the right to reach loopback")
            was_keyless = False
            del service.settings.allow_networks[-len(LOOPBACK) :]
            supervisor.stop()
        with suppress(RedisError):
            overview = state.run(fleet.overview())
            try:
                supervisor.reconcile(overview)
            except OSError as error:  # Out of descriptors or memory, which passes.
                log.warning("cannot start a role: %s", error)
                time.sleep(RESTART_SECONDS)
            backlog = any(queue.queued for queue in overview.queues if queue.model in supervisor.catalog)
            in_hand = overview.in_progress or overview.batches or activity.open_requests
            if busy := bool(backlog or in_hand or (idle_limit and state.run(webhooks.backlog()).waiting)):
                activity.last_seen = time.monotonic()
            elif idle_limit and time.monotonic() - activity.last_seen > idle_limit:
                return
        if busy:
            time.sleep(BUSY_TICK_SECONDS)
        elif activity.requested.wait(IDLE_TICK_SECONDS):
            time.sleep(INTAKE_SECONDS)
