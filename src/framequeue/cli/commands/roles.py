"""`framequeue serve`, and each role by itself."""

from typing import Annotated

from typer import Option

from framequeue.cli.commands.options import Allow, Data, Host, Port, read_settings


def serve(
    port: Port = 8000,
    host: Host = "127.0.0.1",
    data: Data = None,
    model: Annotated[list[str] | None, Option(help="Load it at once; others load at their first job.")] = None,
    allow: Allow = None,
    on_demand: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Run everything on this machine."""
    from framequeue.local.serve import serve

    serve(read_settings(data=data, allow=allow), host, port, model or [], on_demand=on_demand)


def api(
    port: Port = 8000,
    host: Host = "127.0.0.1",
    data: Data = None,
    model: Annotated[list[str] | None, Option(help="/readyz waits for a worker of this model.")] = None,
    allow: Allow = None,
) -> None:
    """Run the HTTP API alone. It needs FRAMEQUEUE_REDIS_URL and FRAMEQUEUE_STORAGE_URL."""
    from framequeue.cli.roles import run_api

    run_api(read_settings(data=data, allow=allow), host, port, model or [])


def worker(
    model: Annotated[str, Option(help="Its name in the catalog.")],
    device: Annotated[str | None, Option(help="cpu, cuda:N, neuron:A-B, or cuda for each GPU.")] = None,
    data: Data = None,
    allow: Allow = None,
) -> None:
    """Run one model's worker. It needs FRAMEQUEUE_REDIS_URL and FRAMEQUEUE_STORAGE_URL."""
    from framequeue.cli.roles import run_worker

    run_worker(read_settings(data=data, allow=allow), model, device)


def dispatcher(data: Data = None, allow: Allow = None) -> None:
    """Run batches, webhooks and clean-up. It needs FRAMEQUEUE_REDIS_URL and FRAMEQUEUE_STORAGE_URL."""
    from framequeue.cli.roles import run_dispatcher

    run_dispatcher(read_settings(data=data, allow=allow))
