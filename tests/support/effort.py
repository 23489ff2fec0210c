"""The same few examples in every ordinary run. EFFORT=20 tries twenty times as many, and new ones each time."""

import os

from hypothesis import HealthCheck, settings

EFFORT = int(os.getenv("EFFORT", "1"))


def examples(count, **more):
    chosen = {"max_examples": count * EFFORT, "derandomize": EFFORT == 1}
    return settings(**chosen, database=None, deadline=None, suppress_health_check=list(HealthCheck), **more)
