"""Puts the commands together, and turns a fault into one line."""

import gc
import sys
from typing import Any

import typer

from framequeue.cli.commands import batches, deploy, jobs, keys, roles, webhooks
from framequeue.cli.commands.compile import compile_models
from framequeue.cli.commands.dashboard import dashboard
from framequeue.cli.commands.doctor import doctor
from framequeue.cli.commands.frames import frames

# At Python's 700, imports and requests in flight set off collections that find nothing: an eighth of their time.
YOUNG_OBJECTS = 10_000

app = typer.Typer(
    help="A fast, self-hosted job queue for vision models.",
    epilog="framequeue --version prints the version.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(roles.serve, roles.api, roles.worker, roles.dispatcher, jobs.submit, batches.batch, batches.batches),
    *(jobs.status, jobs.cancel, batches.pause, batches.resume, batches.retry, batches.search, jobs.models),
    *(frames, dashboard, doctor, deploy.init, deploy.health),
):
    app.command()(command)
app.command("compile")(compile_models)
app.add_typer(keys.app, name="keys")
app.add_typer(webhooks.app, name="webhooks")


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
    gc.set_threshold(YOUNG_OBJECTS)
    if answer := _quick_answer(sys.argv[1:]):
        print(answer)
        return
    try:
        app(prog_name="framequeue")
    except ModuleNotFoundError as error:
        sys.exit(f"framequeue: this command needs {error.name}; install framequeue with its [all] extra, or its role's")
    except Exception as error:
        from framequeue.cli.render.terminal import printable
        from framequeue.schema.errors import JobError, SetupError

        if not isinstance(error, JobError | SetupError | OSError):
            raise
        sys.exit(f"framequeue: {printable(str(error))}")
