"""What `framequeue submit` does for the tasks that make pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from framequeue.cli.render.terminal import note
from framequeue.client import Client
from framequeue.schema.errors import SetupError, explain
from framequeue.schema.job import Job
from framequeue.schema.request import Input


def ids_input(argument: str) -> Input:
    """From a list such as `tokenize` prints."""
    try:
        return Input.model_validate_json(f'{{"image_ids": {argument}}}')
    except ValidationError as error:
        raise SetupError(f"{argument[:40]} is neither a file nor a list of ids: {explain(error)}") from error


def with_prompt(params: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    if len(texts) + ("prompt" in params) != 1:
        raise SetupError('generate takes one prompt, with an <image> for each picture: --text "<image> What is this?"')
    return params | {"prompt": texts[0]} if texts else params


def _addresses(value: Any, prefix: str) -> Iterator[str]:
    if isinstance(value, str) and value.startswith(prefix):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _addresses(part, prefix)


def save_pictures(client: Client, job: Job, folder: Path) -> None:
    """Each as `JOB-N.png`, so that none replaces another."""
    for address in _addresses(job.result, f"/v1/jobs/{job.id}/files/"):
        picture = client.request("GET", address).content
        file = folder / Path(f"{job.id}-{Path(address).name}").name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file.write_bytes(picture)
        except OSError as error:
            raise SetupError(f"cannot save {file}: {error.strerror}; the picture is still at {address}") from error
        note(f"saved {file}")
