"""The Python client, which the commands use too. It needs only the base install."""

from framequeue.client.async_client import AsyncClient
from framequeue.client.client import Client
from framequeue.client.connection import Location
from framequeue.client.webhooks import verify_webhook
from framequeue.schema.batch import Batch
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.job import Job
from framequeue.schema.request import Input

__all__ = ["AsyncClient", "Batch", "Client", "Input", "Job", "JobError", "Location", "SetupError", "verify_webhook"]
