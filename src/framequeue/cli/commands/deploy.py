"""`framequeue init` and `framequeue health`, which containers need."""

import os
import re
import secrets
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from framequeue.cli.commands.options import read_settings

BUNDLED_STORE = """\
# The bundled SeaweedFS. Clients upload to the public address.
FRAMEQUEUE_STORAGE_URL=s3://framequeue
FRAMEQUEUE_S3_ENDPOINT_URL=http://seaweedfs:8333
FRAMEQUEUE_S3_PUBLIC_URL=http://127.0.0.1:8333
FRAMEQUEUE_S3_ACCESS_KEY=framequeue-store
FRAMEQUEUE_S3_SECRET_KEY={secret}

# s3:// inputs and outputs are on AWS, in any region, and use the host's role or the INPUT_S3 keys.
# For another server, set FRAMEQUEUE_INPUT_S3_ENDPOINT_URL. For buckets in the bundled SeaweedFS, remove this line.
FRAMEQUEUE_INPUT_S3_REGION=us-east-1
"""
OUTSIDE_STORE = """\
# An outside S3. Leave its two keys empty to use the host's role.
SEAWEEDFS_REPLICAS=0
FRAMEQUEUE_STORAGE_URL='{url}'
FRAMEQUEUE_S3_ENDPOINT_URL='{endpoint}'
FRAMEQUEUE_S3_REGION=
FRAMEQUEUE_S3_ACCESS_KEY=
FRAMEQUEUE_S3_SECRET_KEY=
"""
SECRETS = """\
# For docker-compose.yml. Keep it secret. Any FRAMEQUEUE_ setting here reaches every role.
FRAMEQUEUE_KEY=fq_{key}
VALKEY_PASSWORD={password}
SEAWEEDFS_SECRET={secret}

"""


def init(
    out: Annotated[Path, Option(dir_okay=False, help="The file to write.")] = Path(".env"),
    storage_url: Annotated[str, Option(help="s3://BUCKET/PREFIX on an outside S3, in place of SeaweedFS.")] = "",
    s3_endpoint_url: Annotated[str, Option(help="That server, if it is not AWS's.")] = "",
) -> None:
    """Write fresh secrets and the first key to .env, for docker compose."""
    from framequeue.schema.errors import SetupError

    if (storage_url or s3_endpoint_url) and not re.fullmatch(r"s3://[\w.-]+(/[^'\\\r\n]*)?", storage_url):
        raise BadParameter("give s3://BUCKET/PREFIX, with no quote or backslash", param_hint="--storage-url")
    if s3_endpoint_url and not re.fullmatch(r"https?://[^'\\\s]+", s3_endpoint_url):
        raise BadParameter("give an http(s) address", param_hint="--s3-endpoint-url")
    values = {name: secrets.token_hex(32) for name in ("key", "password", "secret")}
    template = SECRETS + (OUTSIDE_STORE if storage_url else BUNDLED_STORE)
    try:
        with open(out, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(template.format(url=storage_url, endpoint=s3_endpoint_url, **values))
    except FileExistsError:
        raise SetupError(f"{out} exists, and its secrets may be in use; move it away to start afresh") from None
    print(f"wrote {out}; its FRAMEQUEUE_KEY is the operator's key")


def health(port: Annotated[int | None, Option(min=1, max=65535, help="Ask the API on this port.")] = None) -> None:
    """Succeed if this container's role is making progress."""
    from http.client import HTTPConnection

    from framequeue.schema.errors import SetupError

    if port is None:
        from framequeue.liveness import check_liveness

        check_liveness(read_settings())
        return
    (api := HTTPConnection("127.0.0.1", port)).request("GET", "/readyz")
    if (reply := api.getresponse()).status != 200:
        raise SetupError(f"not ready: {reply.read().decode()}")
