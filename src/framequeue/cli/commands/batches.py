"""The commands that start, steer and search batches."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from framequeue.cli.commands.options import Data, Hardware, Json, Key, ModelName, Param, Url, Wait, Webhook, open_client

if TYPE_CHECKING:
    from framequeue.client import Client
    from framequeue.schema.batch import Action, Batch


def batch(
    source: Annotated[str, Argument(help="s3://BUCKET/PREFIX, a folder, or a list of addresses.")],
    task: Annotated[str, Option(help="Such as embed, classify or caption.")],
    out: Annotated[str, Option(help="s3://BUCKET/PREFIX or a folder.")],
    model: ModelName = None,
    hardware: Hardware = None,
    param: Param = None,
    format: Literal["parquet", "jsonl"] = "parquet",
    include: Annotated[list[str] | None, Option(help="Take only what matches, such as '*.mp4'.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Pass over what matches, such as 'drafts'.")] = None,
    column: Annotated[str | None, Option(help="A list's column of addresses, by name or number.")] = None,
    finish_by: Annotated[str | None, Option(help="Such as 07:00, in your time zone, or 8h.")] = None,
    webhook: Webhook = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace all the results that are in the output.")] = False,
    prune: Annotated[bool, Option("--prune", help="Drop the rows of inputs that have gone from the source.")] = False,
    force: Annotated[bool, Option("--force", help="Prune even if that drops most of the output.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count the inputs, and time a sample.")] = False,
    wait: Wait = True,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Run a task over every picture and video of a source. Run it again for what is new, changed or failed."""
    from datetime import UTC, datetime

    from framequeue.cli.submit import parse_params
    from framequeue.cli.time_options import parse_deadline

    deadline = parse_deadline(finish_by, datetime.now(UTC)) if finish_by else None
    params = parse_params(param or [])
    client = open_client(url, key, data)
    started = client.start_batch(
        source,
        task=task,
        out=out,
        model=model,
        hardware=hardware,
        params=params,
        format=format,
        include=include or [],
        exclude=exclude or [],
        column=column,
        finish_by=deadline,
        webhook=webhook,
        overwrite=overwrite,
        prune=prune,
        force=force,
        dry_run=dry_run,
    )
    if wait or as_json:
        show_batch(client, started, wait=wait, as_json=as_json)
    else:
        print(started.id)


def show_batch(client: "Client", batch: "Batch", *, wait: bool, as_json: bool) -> None:
    from framequeue.cli.render.batches import follow, print_batch
    from framequeue.cli.render.terminal import note

    try:
        batch = follow(client, batch) if wait else batch
    except KeyboardInterrupt:
        note(f"the batch goes on: `framequeue status {batch.id} --watch` follows it, and `cancel` stops it")
        raise
    print_batch(batch, as_json=as_json)
    if wait and (batch.status != "succeeded" or batch.counts.failed):
        raise typer.Exit(1)


def steer(client: "Client", id: str, action: "Action", *, wait: bool = False, as_json: bool) -> None:
    show_batch(client, client.steer(id, action), wait=wait, as_json=as_json)


def batches(url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """List the newest batches."""
    from framequeue.cli.render.batches import print_batches

    print_batches(open_client(url, key, data).batches(), as_json=as_json)


def pause(id: str, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Pause a batch."""
    steer(open_client(url, key, data), id, "pause", as_json=as_json)


def resume(
    id: str, wait: Wait = True, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False
) -> None:
    """Let a paused batch go on."""
    steer(open_client(url, key, data), id, "resume", wait=wait, as_json=as_json)


def retry(
    id: str, wait: Wait = True, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False
) -> None:
    """Run an ended batch again. It does its failures, and whatever else has no rows."""
    steer(open_client(url, key, data), id, "retry", wait=wait, as_json=as_json)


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
    from framequeue.cli.render.batches import print_matches

    if (text is None) == (image is None):
        raise typer.BadParameter("give either a text or --image")
    print_matches(open_client(url, key, data).search(out, text, image=image, limit=limit), as_json=as_json)
