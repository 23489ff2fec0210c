"""`framequeue webhooks`"""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import quote

import typer
from typer import Argument, Option

from framequeue.cli.commands.options import Data, Json, Key, Port, Url, open_client

if TYPE_CHECKING:
    from framequeue.schema.webhooks import Delivery

app = typer.Typer(help="See, replay and try out webhooks.", no_args_is_help=True, rich_markup_mode=None)

DELIVERIES = "/v1/webhooks/deliveries"


def _clock(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _show(delivery: "Delivery", *, tries: int, as_json: bool) -> None:
    from framequeue.cli.render.terminal import printable

    following = f", next at {_clock(delivery.next_try_at)}" if delivery.next_try_at else ""
    lines = [f"{delivery.id}: {delivery.type} {delivery.subject}: {delivery.status}{following}"]
    for one in delivery.tries[-tries:] if tries else ():
        lines.append(f"  {_clock(one.at)} {one.error or f'{one.status} {one.reply}'}".rstrip())
    print(delivery.model_dump_json() if as_json else "\n".join(map(printable, lines)))


@app.command("list")
def list_deliveries(
    status: Literal["pending", "delivered", "failed"] | None = None,
    limit: Annotated[int, Option(min=1, max=1000)] = 20,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """List the newest deliveries."""
    from framequeue.schema.webhooks import DeliveryPage

    wanted = {"limit": limit} | ({"status": status} if status else {})
    page = open_client(url, key, data).request("GET", DELIVERIES, params=wanted)
    for delivery in DeliveryPage.model_validate_json(page.content).deliveries:
        _show(delivery, tries=delivery.status != "delivered", as_json=as_json)


@app.command()
def show(id: str, url: Url = None, key: Key = None, data: Data = None, as_json: Json = False) -> None:
    """Show a delivery's tries."""
    from framequeue.schema.webhooks import Delivery

    found = open_client(url, key, data).request("GET", f"{DELIVERIES}/{quote(id, '')}")
    delivery = Delivery.model_validate_json(found.content)
    _show(delivery, tries=len(delivery.tries), as_json=as_json)


@app.command()
def replay(
    id: Annotated[str | None, Argument(help="One delivery, whatever its status.")] = None,
    since: Annotated[str | None, Option(help="All that have failed since: 8h, 2d, or a date and time.")] = None,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Send deliveries again, now."""
    from framequeue.cli.time_options import parse_since
    from framequeue.schema.webhooks import Delivery

    if id and not since:
        replayed = open_client(url, key, data).request("POST", f"{DELIVERIES}/{quote(id, '')}/replay")
        _show(Delivery.model_validate_json(replayed.content), tries=0, as_json=as_json)
    elif since and not id:
        moment = {"since": parse_since(since, datetime.now(UTC)).isoformat()}
        replayed = open_client(url, key, data).request("POST", f"{DELIVERIES}/replay", params=moment)
        print(replayed.text if as_json else f"{replayed.json()['replayed']} due again")
    else:
        raise typer.BadParameter("give either a delivery's id or --since")


@app.command()
def secret(
    rotate: Annotated[bool, Option("--rotate", help="Make a new one first.")] = False,
    overlap: Annotated[float, Option(min=0, help="Hours for which the old one signs beside the new.")] = 24,
    url: Url = None,
    key: Key = None,
    data: Data = None,
) -> None:
    """Print the secret that this key's deliveries are signed with."""
    client = open_client(url, key, data)
    if rotate:
        client.request("POST", "/v1/webhooks/secret/rotate", params={"overlap_seconds": overlap * 3600})
    print(client.request("GET", "/v1/webhooks/secret").json()["secret"])


@app.command()
def listen(
    port: Port = 8001,
    host: str = "127.0.0.1",
    secret: Annotated[str | None, Option(help="By default, the service is asked for this key's.")] = None,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Be a receiver: verify each delivery, and print it."""
    from framequeue.cli.webhook_listener import receive

    receive(host, port, secret or open_client(url, key, data).webhook_secret(), as_json=as_json)
