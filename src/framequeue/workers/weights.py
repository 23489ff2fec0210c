"""Which weights a worker has, in a form that compares across hosts."""

from framequeue.models.fingerprint import weights_digest

__all__ = ["weights_digest"]
