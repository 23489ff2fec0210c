"""Whether a Redis server can be trusted with jobs."""

import logging
from contextlib import suppress
from typing import Any

from redis import BusyLoadingError, ConnectionError, ResponseError
from redis.exceptions import MasterDownError, NoPermissionError, ReadOnlyError

from framequeue.state.encoding import FORMAT

log = logging.getLogger(__name__)

OLDEST_VERSION = 7  # The first whose scripts take flags.
ACL_RULES = "~fq:* ~framequeue.* ~_kombu.* &fq:* +@all -@dangerous +info"
# A server that has become a replica answers so, while its address leads to the new primary.
DEMOTED = (ReadOnlyError, MasterDownError)
# What the roles do, on names that nothing uses.
TRIALS = {
    "use the keys fq:*": ("DEL", "fq:trial"),
    "use Celery's keys": ("DEL", "framequeue.", "_kombu.binding."),
    "use the channels fq:*": ("PUBLISH", "fq:trial", ""),
    "run scripts": ("EVAL", "#!lua flags=allow-oom\nreturn redis.call('TIME')", 0),
}
FORGETFUL = (
    "this Redis would forget jobs when it restarts; set `appendonly yes` and `appendfsync always` there. "
    "ElastiCache has no such setting: give it a replica with automatic failover, and set "
    "FRAMEQUEUE_REDIS_MAY_FORGET=true. A failover may then lose the last writes, and the loss of both nodes all jobs "
    "and keys"
)


def find_problem(redis: Any, *, may_forget: bool) -> str | None:
    """Returns what is wrong with the server, and the way out. Raises if it may only be starting or failing over."""
    try:
        facts = redis.info()  # Hosted servers often refuse CONFIG.
    except NoPermissionError:
        return _not_permitted("run INFO")
    except ResponseError as error:
        return f"this Redis refuses INFO or the connection ({error}); use one Valkey or Redis 7 server, not a cluster"
    if facts.get("loading"):  # Until it has read its log, it says that it keeps none.
        raise BusyLoadingError("Redis is still loading its data")
    if problem := _wrong_kind(facts) or _lacking_right(redis):
        return problem
    if (policy := facts.get("maxmemory_policy", "noeviction")) != "noeviction":
        advice = "set that to noeviction (on ElastiCache, in a parameter group of your own)"
        return f"this Redis may evict jobs (its maxmemory-policy is {policy}); {advice}"
    if not (facts.get("aof_enabled") or may_forget):
        return FORGETFUL
    if (its_format := int(redis.get("fq:format") or 0)) > FORMAT:
        return f"this Redis holds records of format {its_format}, from a newer framequeue; upgrade this one"
    with suppress(ResponseError):
        if not may_forget and redis.config_get("appendfsync").get("appendfsync", "always") != "always":
            log.warning("Redis does not have `appendfsync always`, so a power cut may lose its last seconds")
    if its_format < FORMAT:
        with suppress(ResponseError):  # It is full, and must still be drained.
            redis.set("fq:format", FORMAT)
    return None


def _wrong_kind(facts: dict[str, Any]) -> str | None:
    mode = facts.get("server_mode") or facts.get("redis_mode")
    if mode == "sentinel":
        return "this Redis is a Sentinel; give an address that always leads to the primary, such as a proxy's"
    if mode == "cluster" or facts.get("cluster_enabled"):
        return "this Redis is a cluster; use one primary (on ElastiCache: not serverless, and cluster mode disabled)"
    if int((version := str(facts.get("redis_version", OLDEST_VERSION))).partition(".")[0]) < OLDEST_VERSION:
        return f"this Redis is version {version}; use Redis {OLDEST_VERSION} or later, or Valkey"
    return None


def _lacking_right(redis: Any) -> str | None:
    for action, command in TRIALS.items():
        try:
            redis.execute_command(*command)
        except NoPermissionError:
            return _not_permitted(action)
        except DEMOTED as error:
            raise ConnectionError("this Redis is a replica, and not the primary") from error
        except ResponseError:  # Such as a full disk, which is an outage like any other.
            continue
    return None


def _not_permitted(action: str) -> str:
    return f"this Redis user may not {action}; give it the ACL rules {ACL_RULES}"
