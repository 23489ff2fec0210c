"""Whether a Redis server can be trusted with jobs."""

import logging
from contextlib import suppress
from typing import Any

from redis import BusyLoadingError, ResponseError

from framequeue.state.encoding import FORMAT

log = logging.getLogger(__name__)


def find_problem(redis: Any, *, may_forget: bool) -> str | None:
    """Returns what is wrong with the server, and the way out. INFO is used since hosted servers often refuse CONFIG."""
    facts = redis.info()
    if facts.get("loading"):  # Until it has read its log, it says that it keeps none.
        raise BusyLoadingError("Redis is still loading its data")
    if (policy := facts.get("maxmemory_policy", "noeviction")) != "noeviction":
        return f"this Redis may evict jobs (its maxmemory-policy is {policy}); set that to noeviction"
    if not (facts.get("aof_enabled") or may_forget):
        advice = (
            "set `appendonly yes` and `appendfsync always` there, or accept that with FRAMEQUEUE_REDIS_MAY_FORGET=true"
        )
        return f"this Redis would forget jobs when it restarts; {advice}"
    if (its_format := int(redis.get("fq:format") or 0)) > FORMAT:
        return f"this Redis holds records of format {its_format}, from a newer framequeue; upgrade this one"
    with suppress(ResponseError):
        if not may_forget and redis.config_get("appendfsync").get("appendfsync", "always") != "always":
            log.warning("Redis does not have `appendfsync always`, so a power cut may lose its last seconds")
    if its_format < FORMAT:
        with suppress(ResponseError):  # It is full, and must still be drained.
            redis.set("fq:format", FORMAT)
    return None
