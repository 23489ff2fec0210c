"""What the parts of a running batch share."""

import threading
from dataclasses import dataclass

from framequeue.dispatcher.pace import Pace
from framequeue.jobs.batch import Tally
from framequeue.jobs.errors import JobError
from framequeue.settings import Settings
from framequeue.store.batches import BatchRecord, Lease
from framequeue.store.blobs import StoreAway
from framequeue.store.places import Place, open_place
from framequeue.store.sources import Sources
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

    def sources(self) -> Sources:
        """What the batch's key may name now. Its grants may have changed since it made the batch."""
        return self.queue.sources_for(self.queue.keys.live(self.record.plan.key), self.lease.id)

    def blame_store(self, fault: JobError) -> JobError:
        """Users' buckets are often on the server of the service's own store. If that is away, it is the real fault."""
        if fault.code == "storage_unavailable":
            try:
                self.queue.blobs.exists("results/probe")
            except StoreAway as away:
                return away
        return fault

    def open_output(self) -> Place:
        return open_place(self.sources(), self.record.plan.request.out, owner=self.record.plan.owner, write=True)
