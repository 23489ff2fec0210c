"""The commands and their options."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from framequeue.settings import Settings

app = typer.Typer(
    help="A fast, self-hosted job queue for vision models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Url = Annotated[str | None, Option(help="The service (FRAMEQUEUE_URL). By default, a local one is used or started.")]
Key = Annotated[str | None, Option(help="The service's key (FRAMEQUEUE_KEY).")]
Data = Annotated[Path | None, Option(help="The folder that holds jobs and uploads (FRAMEQUEUE_DATA).")]
Json = Annotated[bool, Option("--json", help="Print a line of JSON for each item.")]
Host = Annotated[str, Option(help="Any address but loopback needs FRAMEQUEUE_KEY.")]
Port = Annotated[int, Option(min=0, max=65535)]
Allow = Annotated[
    list[Path] | None, Option(exists=True, file_okay=False, help="A folder that file: inputs may be read from.")
]


def _settings(**options: Any) -> "Settings":
    from pydantic import ValidationError

    from framequeue.jobs.errors import SetupError
    from framequeue.settings import Settings

    try:
        return Settings(**{name: value for name, value in options.items() if value})
    except ValidationError as error:
        faults = (f"FRAMEQUEUE_{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors())
        raise SetupError("; ".join(faults)) from None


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

    serve(_settings(data=data, allow=allow), host, port, model or [], on_demand=on_demand)


@app.command()
def api(
    port: Port = 8000,
    host: Host = "127.0.0.1",
    data: Data = None,
    model: Annotated[list[str] | None, Option(help="/readyz waits for a worker of this model.")] = None,
    allow: Allow = None,
) -> None:
    """Run the HTTP API alone, on FRAMEQUEUE_REDIS_URL and FRAMEQUEUE_STORAGE_URL."""
    from framequeue.cli.roles import run_api

    run_api(_settings(data=data, allow=allow), host, port, model or [])


@app.command()
def worker(
    model: Annotated[str, Option(help="Its name in the catalog.")],
    device: Annotated[str | None, Option(help="By default the catalog's, or else cpu.")] = None,
    data: Data = None,
    allow: Allow = None,
) -> None:
    """Run one model's worker, on FRAMEQUEUE_REDIS_URL and FRAMEQUEUE_STORAGE_URL."""
    from framequeue.cli.roles import run_worker

    run_worker(_settings(data=data, allow=allow), model, device)


@app.command()
def submit(
    task: Annotated[str, Argument(help="Such as embed or classify.")],
    files: Annotated[list[str] | None, Argument(help="Files, folders, or s3 and http(s) addresses.")] = None,
    text: Annotated[list[str] | None, Option(help="A text input.")] = None,
    model: Annotated[str | None, Option(help="By default, the catalog's model for the task.")] = None,
    param: Annotated[list[str] | None, Option(help="NAME=VALUE, where VALUE is JSON or plain text.")] = None,
    priority: Literal["live", "bulk"] = "live",
    ttl: Annotated[float | None, Option(help="The longest wait in the queue, in seconds.")] = None,
    wait: Annotated[bool, Option(help="Wait for the results, or only print the jobs' ids.")] = True,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Submit a job for each input, and print the results."""
    from framequeue.cli.local import connect
    from framequeue.cli.submit import gather_sources, parse_params, submit_all

    sources = gather_sources(files or [], text or [])
    fields = {"task": task, "model": model, "params": parse_params(param or []), "priority": priority, "ttl": ttl}
    if not submit_all(connect(_settings(url=url, key=key, data=data)), sources, fields, wait=wait, as_json=as_json):
        raise typer.Exit(1)


@app.command()
def status(id: str, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Show a job."""
    from framequeue.cli.local import connect
    from framequeue.cli.output import print_job

    print_job(id, connect(_settings(url=url, key=key, data=data)).job(id), as_json=as_json)


@app.command()
def cancel(id: str, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Cancel a job. One that has already ended stays as it is."""
    from framequeue.cli.local import connect
    from framequeue.cli.output import print_job

    print_job(id, connect(_settings(url=url, key=key, data=data)).cancel(id), as_json=as_json)


@app.command()
def models(url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """List the catalog, with each model's workers and queue."""
    from framequeue.cli.local import known_models
    from framequeue.cli.output import print_models

    print_models(known_models(_settings(url=url, key=key, data=data)), as_json=as_json)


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


def main() -> None:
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
