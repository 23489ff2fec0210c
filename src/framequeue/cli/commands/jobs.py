"""The commands for jobs. `status` and `cancel` also take a batch."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from framequeue.cli.commands.batches import show_batch, steer
from framequeue.cli.commands.options import (
    Data,
    Hardware,
    Json,
    Key,
    ModelName,
    Param,
    Url,
    Webhook,
    open_client,
    read_settings,
)


def submit(
    task: Annotated[str, Argument(help="Such as embed or classify.")],
    files: Annotated[list[str] | None, Argument(help="Files, folders, or s3 and http(s) addresses.")] = None,
    text: Annotated[list[str] | None, Option(help="A text input, or the prompt of generate.")] = None,
    model: ModelName = None,
    param: Param = None,
    priority: Literal["live", "bulk"] = "live",
    ttl: Annotated[float | None, Option(help="The longest wait in the queue, in seconds.")] = None,
    hardware: Hardware = None,
    webhook: Webhook = None,
    wait: Annotated[bool, Option(help="Wait for the results, or only print the jobs' ids.")] = True,
    out: Annotated[Path, Option(help="The folder for the pictures that a job makes.")] = Path(),
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Submit a job for each input (for generate, one for them all), and print the results."""
    from framequeue.cli.pictures import with_prompt
    from framequeue.cli.submit import gather_sources, parse_params, submit_all

    params = parse_params(param or [])
    if task == "generate":
        params, sources = with_prompt(params, text or []), gather_sources(files or [], [], together=task)
    else:
        sources = gather_sources(files or [], text or [])
    fields: dict[str, Any] = {"model": model, "params": params, "priority": priority, "ttl": ttl}
    fields |= {"hardware": hardware, "webhook": webhook}
    if not submit_all(open_client(url, key, data), task, sources, fields, wait=wait, as_json=as_json, out=out):
        raise typer.Exit(1)


def status(
    id: str,
    watch: Annotated[bool, Option("--watch", help="Show a batch's progress until it ends.")] = False,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Show a job or a batch."""
    from framequeue.cli.render.jobs import print_job
    from framequeue.schema.batch import BATCH_PREFIX

    client = open_client(url, key, data)
    if id.startswith(BATCH_PREFIX):
        show_batch(client, client.batch(id), wait=watch, as_json=as_json)
    else:
        print_job(id, client.job(id), as_json=as_json)


def cancel(id: str, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Cancel a job or a batch. One that has already ended stays as it is."""
    from framequeue.cli.render.jobs import print_job
    from framequeue.schema.batch import BATCH_PREFIX

    if id.startswith(BATCH_PREFIX):
        steer(open_client(url, key, data), id, "cancel", as_json=as_json)
    else:
        print_job(id, open_client(url, key, data).cancel(id), as_json=as_json)


def models(url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """List the catalog, with each model's workers and queue."""
    from framequeue.catalog import load_catalog
    from framequeue.cli.render.jobs import print_models
    from framequeue.client.local import running

    settings = read_settings(url=url, key=key, data=data)
    if settings.url or running(settings.data):
        print_models(open_client(url, key, data).models(), as_json=as_json)
    else:  # Listing the catalog is no reason to start a service.
        from framequeue.tasks.routing import Router

        print_models(Router(load_catalog(settings.catalog)).models(), as_json=as_json)
