"""Puts the routes together."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.routing import Route

from framequeue.api import dashboard
from framequeue.api.auth.guard import Guard
from framequeue.api.parsing.bodies import DeclaredBodies
from framequeue.api.problems import DOCUMENTED, handle_errors
from framequeue.api.protocols import compat
from framequeue.api.protocols.openai import routes as openai
from framequeue.api.routes import batches, health, jobs, keys, s3_events, search, thumbnails, uploads, webhooks
from framequeue.api.service import Service
from framequeue.threads import ThreadGroup


def create_app(service: Service, threads: ThreadGroup | None = None) -> FastAPI:
    """Its background work runs in `threads`, so that a server can stop when any of it ends."""
    group = threads or ThreadGroup(lambda: None)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Jobs must expire and come back even when no worker is left to see to it.
        group.start(service.queue.sweep_until, stop := threading.Event())
        with service.subscriber.finished_jobs(service.waiters.wake):
            async with group.running(service.subscriber.run(), service.callers.refresh_forever()):
                yield
        stop.set()
        await service.queue.state.close_async()

    app = FastAPI(
        title="framequeue",
        version=version("framequeue"),
        summary="A job queue for vision models. If the service has keys, send `Authorization: Bearer KEY`.",
        lifespan=lifespan,
        responses=DOCUMENTED,
        docs_url=None,  # The dashboard shows the document, with nothing from a CDN.
        redoc_url=None,
        # Its traces would hold signed addresses, and looking for a collector costs every request.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    # As a plain route, ahead of the one that documents it: FastAPI's handling would double the cost of a job.
    app.router.routes.insert(0, Route(jobs.router.prefix, jobs.submit_job, methods=["POST"]))
    own = (jobs, uploads, batches, search, webhooks, s3_events, keys, health)
    for routes in (*own, compat, openai, thumbnails, dashboard):
        app.include_router(routes.router)
    handle_errors(app)
    app.add_middleware(DeclaredBodies)
    app.add_middleware(Guard, callers=service.callers, activity=service.activity, max_rate=service.settings.max_rate)
    return app
