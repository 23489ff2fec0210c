"""Every setting, read from FRAMEQUEUE_* environment variables."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import platformdirs
from pydantic import Field, IPvAnyNetwork, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

DAY = 86_400
Span = Annotated[float, Field(gt=0, le=36_500 * DAY)]
REDIS_URL = re.compile(r"rediss?://([^/?#\[\]]*@)?([\w.-]*|\[[\w:.%]+\])(:\d*)?(/[^@?#]*)?(\?\w+=.*)?")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FRAMEQUEUE_", env_ignore_empty=True, hide_input_in_errors=True)

    url: str | None = None
    key: SecretStr | None = None
    keyless: Annotated[dict[IPvAnyNetwork, str], NoDecode] = {}
    public_url: str | None = None

    data: Path = Field(default_factory=lambda: platformdirs.user_data_path("framequeue"))
    cache: Path = Field(default_factory=lambda: platformdirs.user_cache_path("framequeue"))
    catalog: Path | None = None

    redis_url: str = "redis://localhost:6379/0"
    redis_may_forget: bool = False
    storage_url: str | None = None

    s3_endpoint_url: str | None = None
    s3_public_url: str | None = None
    s3_region: str | None = None
    s3_access_key: str | None = None
    s3_secret_key: SecretStr | None = None
    s3_timeout: PositiveFloat | None = None

    input_s3_endpoint_url: str | None = None
    input_s3_region: str | None = None
    input_s3_access_key: str | None = None
    input_s3_secret_key: SecretStr | None = None

    allow: Annotated[list[Path], NoDecode] = []
    allow_networks: Annotated[list[IPvAnyNetwork], NoDecode] = []
    max_file_bytes: PositiveInt = 50 * 2**30
    ranged_read_bytes: PositiveInt = 64 * 2**20
    max_queued: PositiveInt = 1_000_000
    max_stored_bytes: int = Field(2**40, gt=0, le=2**53)
    max_rate: float = Field(5000, ge=1)

    retention_seconds: Span = 7 * DAY
    result_bytes: PositiveInt = 256 * 2**20
    webhook_timeout: PositiveFloat = 15
    webhook_retry_seconds: Span = 3 * DAY

    threads: PositiveInt | None = None
    lease_seconds: PositiveFloat = 10
    retry_seconds: PositiveFloat = 2
    decode_timeout: PositiveFloat = 120
    model_timeout: PositiveFloat = 600
    stall_seconds: PositiveFloat = 120
    drain_seconds: NonNegativeFloat = 90
    idle_exit_seconds: PositiveFloat = 60
    batch_window: PositiveInt = 2048
    part_rows: PositiveInt = 20_000

    log_format: Literal["text", "json"] = "text"
    health_folder: Path | None = None

    @field_validator("allow", "allow_networks", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",") if part.strip()]
        return value

    @field_validator("keyless", mode="before")
    @classmethod
    def _split_pairs(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        pairs = [part.partition("=") for part in cls._split_commas(value)]
        if not all(name.strip() for *_, name in pairs):
            raise ValueError("give NETWORK=KEY, such as 10.0.0.0/8=crawler")
        return {network.strip(): name.strip() for network, _, name in pairs}

    @field_validator("redis_url")
    @classmethod
    def _escape_password(cls, url: str) -> str:
        """Parsers end a password at a slash, and then quote its first part in their errors, as a host or a port."""
        if re.match(r"[\w+-]*sentinel[\w+-]*://", url):
            raise ValueError("Sentinel is not supported; give a redis:// address that always leads to the primary")
        if not url.startswith("unix://") and not REDIS_URL.fullmatch(url):
            scheme, _, rest = url.partition("://")
            login, at, place = rest.rpartition("@")
            if not REDIS_URL.fullmatch(url := f"{scheme}://{quote(login, safe=':%')}{at}{place}"):
                raise ValueError("give redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss://..., or unix://PATH")
        return url

    @field_validator("data", "cache", "catalog")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @field_validator("allow")
    @classmethod
    def _real_folders(cls, folders: list[Path]) -> list[Path]:
        return [folder.expanduser().resolve() for folder in folders]
