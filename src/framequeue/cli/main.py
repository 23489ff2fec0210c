"""The commands and their options."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from framequeue.cli import keys, webhooks
from framequeue.cli.compile import compile_models
from framequeue.cli.dashboard import dashboard
from framequeue.cli.deploy import health, init
from framequeue.cli.doctor import doctor
from framequeue.cli.options import (
    Allow,
    Data,
    Host,
    Json,
    Key,
    ModelName,
    Param,
    Port,
    Url,
    Wait,
    Webhook,
    open_client,
    read_settings,
)

if TYPE_CHECKING:
    from framequeue.client import Client
    from framequeue.jobs.batch import Action, Batch

app = typer.Typer(
    help="A fast, self-hosted job queue for vision models.",
    epilog="framequeue --version prints the version.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def serve(
    port: Port = 8000,
    host: Host = "127.0.0.1",
    data: Data = None,
    model: Annotated[list[str] | None, Option(help="Load it at once; others load at their first job.")] = None,
    allow: Allow = None,
    on_demand: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Run everything on this machine."""
    from framequeue.cli.serve import serve

    serve(read_settings(data=data, allow=allow), host, port, model or [], on_demand=on_demand)


@app.command()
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


@app.command()
def worker(
    model: Annotated[str, Option(help="Its name in the catalog.")],
    device: Annotated[str | None, Option(help="cpu, cuda:N, neuron:A-B, or cuda for each GPU.")] = None,
    data: Data = None,
    allow: Allow = None,
) -> None:
    """Run one model's worker. It needs FRAMEQUEUE_REDIS_URL and FRAMEQUEUE_STORAGE_URL."""
    from framequeue.cli.roles import run_worker

    run_worker(read_settings(data=data, allow=allow), model, device)


@app.command()
def dispatcher(data: Data = None, allow: Allow = None) -> None:
    """Run batches, webhooks and clean-up. It needs FRAMEQUEUE_REDIS_URL and FRAMEQUEUE_STORAGE_URL."""
    from framequeue.cli.roles import run_dispatcher

    run_dispatcher(read_settings(data=data, allow=allow))


@app.command()
def submit(
    task: Annotated[str, Argument(help="Such as embed or classify.")],
    files: Annotated[list[str] | None, Argument(help="Files, folders, or s3 and http(s) addresses.")] = None,
    text: Annotated[list[str] | None, Option(help="A text input, or the prompt of generate.")] = None,
    model: ModelName = None,
    param: Param = None,
    priority: Literal["live", "bulk"] = "live",
    ttl: Annotated[float | None, Option(help="The longest wait in the queue, in seconds.")] = None,
    hardware: Annotated[Literal["cpu", "cuda", "neuron"] | None, Option(help="Only such a worker takes it.")] = None,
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
    fields: dict[str, Any] = {
        "model": model,
        "priority": priority,
        "ttl": ttl,
        "hardware": hardware,
        "webhook": webhook,
    }
    fields |= {"params": params}
    if not submit_all(open_client(url, key, data), task, sources, fields, wait=wait, as_json=as_json, out=out):
        raise typer.Exit(1)


@app.command()
def batch(
    source: Annotated[str, Argument(help="s3://BUCKET/PREFIX, a folder, or a list of addresses.")],
    task: Annotated[str, Option(help="Such as embed, classify or caption.")],
    out: Annotated[str, Option(help="s3://BUCKET/PREFIX or a folder.")],
    model: ModelName = None,
    param: Param = None,
    format: Literal["parquet", "jsonl"] = "parquet",
    include: Annotated[list[str] | None, Option(help="Take only what matches, such as '*.mp4'.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Pass over what matches, such as 'drafts'.")] = None,
    column: Annotated[str | None, Option(help="A list's column of addresses, by name or number.")] = None,
    finish_by: Annotated[str | None, Option(help="Such as 07:00, in your time zone, or 8h.")] = None,
    webhook: Webhook = None,
    overwrite: Annotated[bool, Option("--overwrite", help="First delete the results that are in the output.")] = False,
    prune: Annotated[bool, Option("--prune", help="Drop the rows of inputs that have gone from the source.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count the inputs, and time a sample.")] = False,
    wait: Wait = True,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Run a task over every picture and video of a source. Run it again for what is new, changed or failed."""
    from datetime import UTC, datetime

    from framequeue.cli.deadlines import parse_deadline
    from framequeue.cli.submit import parse_params

    deadline = parse_deadline(finish_by, datetime.now(UTC)) if finish_by else None
    params = parse_params(param or [])
    client = open_client(url, key, data)
    started = client.start_batch(
        source,
        task=task,
        out=out,
        model=model,
        params=params,
        format=format,
        include=include or [],
        exclude=exclude or [],
        column=column,
        finish_by=deadline,
        webhook=webhook,
        overwrite=overwrite,
        prune=prune,
        dry_run=dry_run,
    )
    if wait or as_json:
        _show_batch(client, started, wait=wait, as_json=as_json)
    else:
        print(started.id)


def _show_batch(client: "Client", batch: "Batch", *, wait: bool, as_json: bool) -> None:
    from framequeue.cli.batch import follow, print_batch
    from framequeue.cli.output import note

    try:
        batch = follow(client, batch) if wait else batch
    except KeyboardInterrupt:
        note(f"the batch goes on: `framequeue status {batch.id} --watch` follows it, and `cancel` stops it")
        raise
    print_batch(batch, as_json=as_json)
    if wait and (batch.status != "succeeded" or batch.counts.failed):
        raise typer.Exit(1)


def _steer(client: "Client", id: str, action: "Action", *, wait: bool = False, as_json: bool) -> None:
    _show_batch(client, client.steer(id, action), wait=wait, as_json=as_json)


@app.command()
def batches(url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """List the newest batches."""
    from framequeue.cli.batch import print_batches

    print_batches(open_client(url, key, data).batches(), as_json=as_json)


@app.command()
def status(
    id: str,
    watch: Annotated[bool, Option("--watch", help="Show a batch's progress until it ends.")] = False,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Show a job or a batch."""
    from framequeue.cli.output import print_job
    from framequeue.jobs.batch import BATCH_PREFIX

    client = open_client(url, key, data)
    if id.startswith(BATCH_PREFIX):
        _show_batch(client, client.batch(id), wait=watch, as_json=as_json)
    else:
        print_job(id, client.job(id), as_json=as_json)


@app.command()
def cancel(id: str, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Cancel a job or a batch. One that has already ended stays as it is."""
    from framequeue.cli.output import print_job
    from framequeue.jobs.batch import BATCH_PREFIX

    if id.startswith(BATCH_PREFIX):
        _steer(open_client(url, key, data), id, "cancel", as_json=as_json)
    else:
        print_job(id, open_client(url, key, data).cancel(id), as_json=as_json)


@app.command()
def pause(id: str, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Pause a batch."""
    _steer(open_client(url, key, data), id, "pause", as_json=as_json)


@app.command()
def resume(
    id: str, wait: Wait = True, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False
) -> None:
    """Let a paused batch go on."""
    _steer(open_client(url, key, data), id, "resume", wait=wait, as_json=as_json)


@app.command()
def retry(
    id: str, wait: Wait = True, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False
) -> None:
    """Run an ended batch again. It does its failures, and whatever else has no rows."""
    _steer(open_client(url, key, data), id, "retry", wait=wait, as_json=as_json)


@app.command()
def search(
    out: Annotated[str, Argument(help="The output of an embed batch.")],
    text: Annotated[str | None, Argument(help="What to look for.")] = None,
    image: Annotated[str | None, Option(help="A picture to look for instead: a file or an address.")] = None,
    limit: Annotated[int, Option(min=1, max=1000)] = 10,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Search a batch's embeddings. A video comes with its best moment."""
    from framequeue.cli.batch import print_matches

    if (text is None) == (image is None):
        raise typer.BadParameter("give either a text or --image")
    print_matches(open_client(url, key, data).search(out, text, image=image, limit=limit), as_json=as_json)


@app.command()
def models(url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """List the catalog, with each model's workers and queue."""
    from framequeue.catalog import load_catalog
    from framequeue.cli.output import print_models
    from framequeue.client.local import running

    settings = read_settings(url=url, key=key, data=data)
    if settings.url or running(settings.data):
        print_models(open_client(url, key, data).models(), as_json=as_json)
    else:  # Listing the catalog is no reason to start a service.
        from framequeue.tasks.routing import Router

        print_models(Router(load_catalog(settings.catalog)).models(), as_json=as_json)


app.command()(dashboard)
app.command()(doctor)
app.command()(init)
app.command()(health)
app.command("compile")(compile_models)
app.add_typer(keys.app, name="keys")
app.add_typer(webhooks.app, name="webhooks")


@app.command()
def frames(
    files: list[Path],
    out: Annotated[Path, Option(file_okay=False, help="Gets a folder for each file.")],
    count: Annotated[int, Option(min=1, help="Frames of a video.")] = 10,
    start: Annotated[float, Option(min=0, help="In seconds.")] = 0,
    end: Annotated[float | None, Option(min=0, help="In seconds.")] = None,
    sampling: Literal["exact", "keyframes"] = "exact",
    as_json: Json = False,
) -> None:
    """Save what the models are shown, at full size."""
    from framequeue.cli.frames import save_all

    if not save_all(files, out, count, start, end, keyframes=sampling == "keyframes", as_json=as_json):
        raise typer.Exit(1)


def _quick_answer(words: list[str]) -> str | None:
    """For `--version` and `COMMAND --help`. typer loads pydantic to parse a line, which would double their time."""
    if words == ["--version"]:
        from importlib.metadata import version

        return f"framequeue {version('framequeue')}"
    if words[-1:] != ["--help"]:
        return None
    command: Any = typer.main.get_command(app)
    for name in words[:-1]:
        if not (command := getattr(command, "commands", {}).get(name)):
            return None
    return str(command.get_help(typer.Context(command, info_name=" ".join(["framequeue", *words[:-1]]))))


def main() -> None:
    if answer := _quick_answer(sys.argv[1:]):
        print(answer)
        return
    try:
        app(prog_name="framequeue")
    except ModuleNotFoundError as error:
        sys.exit(f"framequeue: this command needs {error.name}; install framequeue with its [all] extra, or its role's")
    except Exception as error:
        from framequeue.cli.output import printable
        from framequeue.jobs.errors import JobError, SetupError

        if not isinstance(error, JobError | SetupError | OSError):
            raise
        sys.exit(f"framequeue: {printable(str(error))}")
