"""Plays the API's and a worker's part against Redis, with no process of theirs."""

from framequeue.schema.batch import BatchRequest
from framequeue.schema.errors import JobError
from framequeue.schema.job import new_id
from framequeue.schema.recipe import Recipe
from framequeue.state import batches, claims, fleet, jobs
from framequeue.state.batches import Lease, NewItem, Plan
from framequeue.state.claims import Claimer
from framequeue.state.connection import State


class Records(State):
    def __init__(self, settings):
        super().__init__(settings)
        self._claimers = {}

    def submit(self, new):
        """Returns the id that stands for each job, or the code of its refusal."""
        return [x.code if isinstance(x, JobError) else x.id for x in self.run(jobs.submit(new))[0]]

    def claim(self, model, room, window, spare=0, hardware=None, weights=""):
        claimer = self._claimers.setdefault((model, hardware), Claimer(self, model, hardware))
        return claimer.claim(room, window, spare, weights)

    def commit(self, outcomes):
        return self.run(claims.commit(outcomes))

    def renew(self, held):
        return self.run(claims.renew(held))

    def sweep(self, calm=0):
        return self.run(claims.sweep(calm))

    def save_pieces(self, *arguments):
        return self.run(claims.save_pieces(*arguments))

    def cancel(self, id):
        return self.run(jobs.cancel(id))

    def get(self, id):
        """The fields exactly as Redis has them."""
        return {name.decode(): value for name, value in self.client.hgetall(f"fq:job:{id}").items()} or None

    def newest(self, count):
        return self.run(jobs.page("operator", "", count, {})).records

    def create_batch(self, id, out=None, digest=""):
        recipe = Recipe(
            task="echo",
            model="m",
            weights=None,
            revision=None,
            precision="auto",
            options=None,
            params={},
            format="jsonl",
        )
        plan = Plan(request=BatchRequest(source="", task="echo", out=out or id), recipe=recipe, owner=False)
        return self.run(batches.create(id, plan, digest, None))


def batch_lease(records, items, cost=1):
    """A batch with that many items queued, as its dispatcher holds it."""
    records.create_batch(f"batch_{new_id()}")
    lease = Lease.claim(records)
    records.client.zadd("fq:batches:leases", {lease.id: 2**53})  # However short the test's leases are.
    lease.feed("echo", [NewItem(new_id(), cost, b"{}") for _ in range(items)])
    return lease


def backlog(records):
    return sum(queue.queued for queue in records.run(fleet.overview()).queues)
