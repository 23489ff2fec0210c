"""`framequeue keys`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from framequeue.cli.commands.options import Data, Json, Key, Url, open_client, read_settings

if TYPE_CHECKING:
    from framequeue.schema.keys import Key as ApiKey
    from framequeue.state.connection import State

app = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, Argument(help="Lower-case letters, digits, - and _.")]


def _in_redis(url: str | None, data: Path | None) -> "State | None":
    """A fleet's first key is made before its API can start, so on its hosts these commands go straight to Redis."""
    settings = read_settings(url=url)
    if settings.url or data or "redis_url" not in settings.model_fields_set:
        return None
    from framequeue.state.connection import connect_now

    return connect_now(settings)


def _show(key: "ApiKey", *, as_json: bool) -> None:
    from framequeue.cli.render.terminal import printable

    facts = {"reads": " ".join(key.read), "writes": " ".join(key.write)}
    limits = ("max_queued", "max_rate", "max_stored_bytes")
    facts |= {name: f"{limit:.15g}" for name in limits if (limit := getattr(key, name))}
    described = "; ".join(f"{name} {fact}" for name, fact in facts.items() if fact) or "no buckets or folders"
    print(key.model_dump_json() if as_json else printable(f"{key.name}: {'revoked' if key.revoked_at else described}"))


@app.command()
def create(
    name: Name,
    read: Annotated[list[str] | None, Option(help="s3://BUCKET/PREFIX or a folder that it may read.")] = None,
    write: Annotated[list[str] | None, Option(help="One that it may also send a batch's output to.")] = None,
    max_queued: Annotated[int | None, Option(min=1, help="Unfinished jobs (FRAMEQUEUE_MAX_QUEUED).")] = None,
    max_rate: Annotated[float | None, Option(min=1, help="Requests a second (FRAMEQUEUE_MAX_RATE).")] = None,
    max_stored_bytes: Annotated[
        int | None, Option(min=1, help="Of its jobs' files and its uploads (FRAMEQUEUE_MAX_STORED_BYTES).")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Take the place, and the jobs, of a key of this name.")] = False,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Make a key, and print its secret this once. From the first key on, every caller needs one."""
    from framequeue.client.inputs import address
    from framequeue.schema.errors import validated
    from framequeue.schema.keys import KeyRequest, NewKey

    grants = {"read": [*map(address, read or ())], "write": [*map(address, write or ())]}
    limits = {"max_queued": max_queued, "max_rate": max_rate, "max_stored_bytes": max_stored_bytes}
    request = validated(KeyRequest, {"name": name} | limits | grants)
    if state := _in_redis(url, data):
        from framequeue.state import keys

        made = state.run(keys.create(request, replace=replace))
    else:
        sent = {"json": request.model_dump(exclude_none=True), "params": {"replace": replace}}
        made = NewKey.model_validate_json(open_client(url, key, data).request("POST", "/v1/keys", **sent).content)
    print(made.model_dump_json() if as_json else made.secret)


@app.command("list")
def list_keys(url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """List the keys, with what each may do."""
    from framequeue.schema.keys import Key as ApiKey

    if state := _in_redis(url, data):
        from framequeue.state import keys

        found = [dict(one) for one in state.run(keys.by_name()).values()]
    else:
        found = open_client(url, key, data).request("GET", "/v1/keys").json()["keys"]
    for one in found:
        _show(ApiKey(**one), as_json=as_json)


@app.command()
def revoke(name: Name, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Stop a key from working. The jobs that it has submitted go on."""
    from urllib.parse import quote

    from framequeue.schema.keys import Key as ApiKey

    if state := _in_redis(url, data):
        from framequeue.state import keys

        revoked = state.run(keys.revoke(name))
    else:
        revoked = ApiKey(**open_client(url, key, data).request("DELETE", f"/v1/keys/{quote(name, '')}").json())
    _show(revoked, as_json=as_json)
