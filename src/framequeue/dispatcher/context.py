"""What the parts of a running batch share."""

import threading
from dataclasses import dataclass

from framequeue.dispatcher.pace import Pace
from framequeue.jobs.batch import Tally
from framequeue.settings import Settings
from framequeue.store.batches import BatchRecord, Lease
from framequeue.tasks.queue import Queue


@dataclass
class Context:
    settings: Settings
    queue: Queue
    lease: Lease
    record: BatchRecord  # As it was when this dispatcher took it.
    stopping: threading.Event
    pace: Pace
    tally: Tally
    setback: str | None = None  # The fault that it is sitting out.

    @property
    def going(self) -> bool:
        return self.lease.status == "running" and not self.stopping.is_set()
