"""A fast, self-hosted job queue for vision models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framequeue.client import AsyncClient, Batch, Client, Input, Job, JobError, SetupError, verify_webhook

__all__ = ["AsyncClient", "Batch", "Client", "Input", "Job", "JobError", "SetupError", "verify_webhook"]


def __getattr__(name: str) -> Any:
    """Imports the client on first use, since every command and worker imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'framequeue' has no attribute {name!r}")
    return getattr(importlib.import_module("framequeue.client"), name)
