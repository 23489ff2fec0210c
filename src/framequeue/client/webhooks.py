"""The receiving end of a webhook."""

from collections.abc import Mapping
from datetime import datetime

from pydantic import BaseModel
from standardwebhooks import Webhook, WebhookVerificationError

from framequeue.schema.batch import Batch
from framequeue.schema.errors import JobError
from framequeue.schema.job import Job


class WebhookEvent(BaseModel):
    id: str  # The same for each try of one delivery.
    type: str
    timestamp: datetime
    data: Job | Batch


def verify_webhook(body: bytes | str, headers: Mapping[str, str], secret: str) -> WebhookEvent:
    """Raises `JobError` unless the service signed these very bytes, in the last five minutes."""
    named = {name.lower(): value for name, value in headers.items()}
    verifier = Webhook(secret)
    try:
        event = verifier.verify(body, named)
    except (WebhookVerificationError, ValueError) as error:
        message = f"the webhook is not genuine: {error}; verify the raw body, with the secret of the job's key"
        raise JobError("bad_signature", message) from error
    return WebhookEvent.model_validate(event | {"id": named["webhook-id"]})
