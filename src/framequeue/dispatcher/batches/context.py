"""What the parts of a running batch share."""

import threading
from dataclasses import dataclass

from framequeue.dispatcher.batches.forecast import Forecaster
from framequeue.dispatcher.thumbnails import Thumbnails
from framequeue.inputs.locations import open_location
from framequeue.inputs.sources import Sources
from framequeue.schema.batch import Tally
from framequeue.schema.errors import JobError
from framequeue.schema.keys import Key
from framequeue.schema.workers import WorkerInfo
from framequeue.settings import Settings
from framequeue.state import batches, fleet, keys
from framequeue.state.batches import BatchRecord, Lease
from framequeue.storage.driver import Driver, StoreUnavailable
from framequeue.tasks.queue import Queue


@dataclass
class Context:
    settings: Settings
    queue: Queue
    thumbnails: Thumbnails
    lease: Lease
    record: BatchRecord  # As it was when this dispatcher took it.
    stopping: threading.Event
    forecaster: Forecaster
    tally: Tally
    setback: str | None = None  # The fault that it is waiting out.

    @property
    def going(self) -> bool:
        return self.lease.status == "running" and not self.stopping.is_set()

    def key(self) -> Key:
        return self.queue.state.run(keys.valid(self.record.plan.key))

    def current_record(self) -> BatchRecord:
        return self.queue.state.run(batches.get(self.lease.id)) or self.record

    def workers(self) -> list[WorkerInfo]:
        """Those that may take the batch's inputs."""
        batch = self.record.batch
        return [x for x in self.queue.state.run(fleet.overview()).workers if x.serves(batch.model, batch.hardware)]

    def sources(self) -> Sources:
        """What the batch's key may name now. Its grants may have changed since it made the batch."""
        return self.queue.sources_for(self.key(), self.lease.id)

    def blame_store(self, fault: JobError) -> JobError:
        """Users' buckets are often on the server of the service's own store. If that is away, it is the real fault."""
        if fault.code == "storage_unavailable":
            try:
                self.queue.blobs.check()
            except StoreUnavailable as outage:
                return outage
        return fault

    def open_output(self) -> Driver:
        return open_location(self.sources(), self.record.plan.request.out, owner=self.record.plan.owner, write=True)
