"""A stand-in for a model on a device of its own: a batch takes time, and no CPU."""

import time
from typing import ClassVar

from framequeue.models import Model, Params

BATCH_SECONDS = 0.1


class Texts(Params):
    accepts: ClassVar = ("text",)


class Sleeper(Model):
    tasks: ClassVar = {"sleep": Texts}

    def run(self, batch):
        time.sleep(BATCH_SECONDS)
        return [{} for _ in batch]
