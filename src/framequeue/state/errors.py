"""What a call to Redis may raise, and the refusals that several operations share."""

from redis import RedisError as RedisError

from framequeue.schema.errors import JobError, SetupError


class UnsafeRedis(SetupError, RedisError):
    """It stops a role at its start. One that is running already treats it as an outage."""


def key_reused() -> JobError:
    return JobError("idempotency_key_reused", "this Idempotency-Key was used with a different request")


def too_many_bytes(limit: int) -> JobError:
    advice = "delete some jobs, or wait for old jobs and uploads to go"
    return JobError("too_many_bytes", f"this key may keep {limit} bytes in the store (max_stored_bytes); {advice}")
