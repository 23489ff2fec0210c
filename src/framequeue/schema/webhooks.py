"""Webhooks, as clients ask for them and see them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, HttpUrl, ValidationError

DeliveryStatus = Literal["pending", "delivered", "failed"]


def _in_its_one_spelling(url: str) -> str:
    try:
        return str(HttpUrl(url))
    except ValidationError as error:
        raise ValueError(f"not an http or https address: {error.errors()[0]['msg']}") from None


WebhookUrl = Annotated[str, AfterValidator(_in_its_one_spelling)]


class Try(BaseModel):
    at: datetime
    seconds: float
    status: int | None = Field(None, description="The receiver's HTTP status, if it answered.")
    reply: str = Field("", description="The start of its answer.")
    error: str | None = Field(None, description="Why there was no answer.")


class Delivery(BaseModel):
    id: str = Field(description="The `webhook-id` of every try.")
    type: str
    subject: str = Field(description="The id of its job or batch.")
    url: str = Field(description="Without its password and signature.")
    status: DeliveryStatus
    created_at: datetime
    next_try_at: datetime | None
    try_count: int
    tries: list[Try] = Field(description="The latest 20, oldest first.")


class DeliveryPage(BaseModel):
    deliveries: list[Delivery]
    next: str | None = Field(description="Pass it as `after` for the next page.")
