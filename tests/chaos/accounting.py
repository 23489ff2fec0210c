"""What became of every job and batch that the service accepted."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress

import orjson

from framequeue.state.channels import Subscriber
from framequeue.state.connection import State
from tests.chaos.load import until

READERS = 16
PATIENCE_SECONDS = 300  # Longer than a job's retries.


def count_endings(settings):
    """By id, how often Redis announces a job's end from now on. It announces each in the step that makes it."""
    subscriber, endings = Subscriber(State(settings)), Counter()

    def listen():
        with subscriber.finished_jobs(lambda ids: endings.update(ids or ())):
            asyncio.run(subscriber.run())

    threading.Thread(target=listen, daemon=True).start()
    return endings


async def settle(load):
    """What has not happened by the end of this shows in the accounts."""
    tickets = load.tickets.values()
    with suppress(TimeoutError):
        await until(lambda: all(x.done and (x.deliveries or not x.webhook) for x in tickets), "", PATIENCE_SECONDS)


async def _read_again(load):
    """Gives the names of the accepted jobs that the service no longer has, or that have not ended."""
    unread, lost = (ticket for ticket in load.tickets.values() if ticket.id), []
    patience = PATIENCE_SECONDS

    async def read():
        nonlocal patience
        for ticket in unread:
            answer = await load.ask(
                "GET", f"/v1/jobs/{ticket.id}", key=ticket.key, headers={"Prefer": f"wait={patience}"}
            )
            if (job := answer.body).get("finished_at"):
                ticket.told(job)
            else:
                lost.append(f"{ticket.name}: {job.get('status')}")
                patience = 0

    await asyncio.gather(*(read() for _ in range(READERS)))
    return lost


async def _copies(load):
    """How many jobs the service lists for each that was sent."""
    copies = Counter()
    for key in (None, *load.secrets):
        after = ""
        while after is not None:
            page = (await load.ask("GET", "/v1/jobs", key=key, params={"limit": 1000, "after": after})).body
            copies.update(job["metadata"]["name"] for job in page["jobs"])
            after = page["next"]
    return copies


def _wrongly_ended(ticket):
    if not ticket.params.get("segfault"):
        return ticket.wrong
    return None if "'crashed'" in (ticket.wrong or "") else "it should have failed as crashed"


async def account_for_jobs(load, journal, endings):
    """For each way in which the promise can be broken, the jobs that show it."""
    lost, copies, tickets = await _read_again(load), await _copies(load), load.tickets.values()
    return {
        "never accepted": [x.name for x in tickets if not x.id],
        "lost": lost,
        "made twice": [name for name, count in copies.items() if count > 1],
        "with two results": [x.name for x in tickets if len(x.runs) > 1 or len(x.statuses) > 1 or endings[x.id] > 1],
        "with a result from no run of theirs": [
            x.name for x in tickets if x.runs - {run.id for run in journal.runs(x.name)}
        ],
        "wrongly failed, or wrong": [f"{x.name}: {why}" for x in tickets if (why := _wrongly_ended(x))],
        "without their webhook": [x.name for x in tickets if x.webhook and not x.deliveries],
        "with webhooks under two ids": [x.name for x in tickets if len(x.deliveries) > 1],
    }


async def account_for_batches(load, s3, batches, colours):
    """The batches whose output is not one right row for each input."""
    wrong, deadline = [], asyncio.get_running_loop().time() + PATIENCE_SECONDS
    for accepted in batches:
        while (batch := (await load.ask("GET", f"/v1/batches/{accepted['id']}")).body)["status"] == "running":
            if asyncio.get_running_loop().time() > deadline:
                break
            await asyncio.sleep(0.2)
        parts = s3.keys(batch["out"].removeprefix(f"s3://{s3.bucket}/") + "results/")
        texts = [s3.client.get_object(Bucket=s3.bucket, Key=key)["Body"].read() for key in parts]
        rows = sorted((row["uri"], row["seen"]) for text in texts for row in map(orjson.loads, text.splitlines()))
        if batch["status"] != "succeeded" or rows != sorted(colours.items()):
            wrong.append(f"{batch['out']}: {batch['status']} with {len(rows)} rows, {batch['error']}")
    return wrong
