"""API keys, as the operator makes and sees them."""

import re
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

# Whoever has FRAMEQUEUE_KEY, owns the data folder, or calls a service that has no keys.
OPERATOR = "operator"
SECRET_PREFIX = "fq_key_"  # Tells a key that was made from the operator's, which is in the same setting.
KEY_NAME = r"[a-z0-9][a-z0-9_-]{0,62}"


def _as_folder(url: str) -> str:
    """`s3://photos/cats` must not also grant `cats-private`."""
    url = re.sub(r"/\*+$", "/", url)
    if "*" in url or not re.fullmatch(r"(?s)s3://[\w.-]+(/.*)?|file:///.*", url):
        raise ValueError(f"{url!r} is neither s3://BUCKET/PREFIX nor file:///FOLDER")
    return url if url.endswith("/") else f"{url}/"


Grant = Annotated[str, Field(max_length=2048), AfterValidator(_as_folder)]


class KeyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=f"^{KEY_NAME}$")
    read: list[Grant] = Field([], max_length=256, description="S3 prefixes and folders that it may read.")
    write: list[Grant] = Field([], max_length=256, description="Those that it may also send a batch's output to.")
    max_queued: int | None = Field(None, gt=0, le=2**53, description="Unfinished jobs. By default, the service's.")
    max_rate: float | None = Field(None, ge=1, le=1e9, description="Requests a second. By default, the service's.")
    max_stored_bytes: int | None = Field(
        None, gt=0, le=2**53, description="Of its jobs' files and its uploads. By default, the service's."
    )


class Key(KeyRequest):
    model_config = ConfigDict(extra="ignore")

    created_at: datetime | None = None
    revoked_at: datetime | None = None


class NewKey(Key):
    secret: str = Field(description="What its holder sends. Only a hash is kept, so it is shown this once.")
