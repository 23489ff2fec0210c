"""The options that commands share, and what they make of them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

if TYPE_CHECKING:
    from framequeue.client import Client
    from framequeue.settings import Settings

Url = Annotated[str | None, Option(help="The service (FRAMEQUEUE_URL). By default, a local one is used or started.")]
Key = Annotated[str | None, Option(help="The service's key (FRAMEQUEUE_KEY).")]
Data = Annotated[Path | None, Option(help="The folder that holds jobs and uploads (FRAMEQUEUE_DATA).")]
Json = Annotated[bool, Option("--json", help="Print a line of JSON for each item.")]
Host = Annotated[str, Option(help="Any address but loopback needs a key.")]
Port = Annotated[int, Option(min=0, max=65535)]
Allow = Annotated[
    list[Path] | None, Option(exists=True, file_okay=False, help="A folder that callers may name as a file: address.")
]
Hardware = Annotated[Literal["cpu", "cuda", "neuron"] | None, Option(help="Only such a worker takes it.")]
ModelName = Annotated[str | None, Option(help="By default, the catalog's model for the task.")]
Param = Annotated[list[str] | None, Option(help="NAME=VALUE, where VALUE is JSON or plain text.")]
Webhook = Annotated[str | None, Option(help="An address that gets a signed POST when it ends.")]
Wait = Annotated[bool, Option(help="Show its progress until it ends. The batch goes on either way.")]


def read_settings(**options: Any) -> "Settings":
    from pydantic import ValidationError

    from framequeue.schema.errors import SetupError
    from framequeue.settings import Settings

    try:
        return Settings(**{name: value for name, value in options.items() if value})
    except ValidationError as error:
        faults = (f"FRAMEQUEUE_{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors())
        raise SetupError("; ".join(faults)) from None


def open_client(url: str | None, key: str | None, data: Path | None) -> "Client":
    from framequeue.client import Client

    read_settings(url=url, key=key, data=data)  # For its wording of a wrong setting.
    return Client(url or None, key or None, data=data)
