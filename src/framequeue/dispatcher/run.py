"""One go at a batch: read what the output has, list the source, and do the difference."""

import time
from contextlib import closing

from framequeue.dispatcher.breaker import Breaker
from framequeue.dispatcher.context import Context
from framequeue.dispatcher.inventory import Inventory
from framequeue.dispatcher.listing import Listing
from framequeue.dispatcher.output import Output, load_rows
from framequeue.dispatcher.report import write_report
from framequeue.dispatcher.window import Window
from framequeue.jobs.batch import BatchStatus
from framequeue.jobs.errors import JobError
from framequeue.models import Params
from framequeue.store.outputs.manifest import read_manifest
from framequeue.store.places import open_place

POLL_SECONDS = 0.05
# While the workers have plenty to do, looking often only takes a laptop's cores from the model.
STOCKED, STOCKED_POLL_SECONDS = 32, 0.25
SAMPLE_INPUTS, SAMPLE_SECONDS = 32, 30


def run(context: Context, params: Params) -> BatchStatus:
    """Gives the status that it stopped for, which is `running` if the dispatcher is leaving."""
    # The source comes first, so that a list that cannot be read costs the output nothing.
    with (
        closing(Listing(context)) as listing,
        closing(Inventory()) as inventory,
        closing(Output(context, inventory, params)) as output,
    ):
        context.tally, context.setback = inventory.tally, None
        window, breaker = Window(context, params), Breaker(context.record.resumed_from)
        while context.going and not inventory.complete:
            busy = _list_more(listing, inventory)
            if window.room:
                window.feed(inventory.next_inputs(window.room))
            busy |= _collect(context, window, output, inventory, breaker)
            output.save_if_due()
            if not busy:
                time.sleep(STOCKED_POLL_SECONDS if len(window.in_flight) > STOCKED else POLL_SECONDS)

        status = "succeeded" if inventory.complete and context.lease.status == "running" else context.lease.status
        if status == "running":
            return status  # What has ended stays in Redis for the next dispatcher.
        while _collect(context, window, output, inventory, breaker):
            pass
        if status == "succeeded" and context.record.batch.prune:
            inventory.prune()
        output.save(final=True)
        write_report(context, output, inventory, status)
        output.save_manifest(status)
        return status


def _list_more(listing: Listing, inventory: Inventory) -> bool:
    """Whether more is ready."""
    if not inventory.tally.listed:
        if (page := listing.next_page()) is None:
            inventory.end_listing()
        else:
            inventory.add(page)
            return bool(page)
    return False


def _collect(context: Context, window: Window, output: Output, inventory: Inventory, breaker: Breaker) -> bool:
    """Whether more is ready."""
    for ended in window.collect():
        is_news = not inventory.failed_before(ended.input.uri)
        inventory.end(ended.input.uri, ended.error)
        output.add(ended)
        if is_news and (cause := breaker.note(ended.error, inventory.tally)):
            context.lease.pause(cause)
    return window.more_ended


def rehearse(context: Context, params: Params) -> BatchStatus:
    """A dry run: the whole listing, and a sample through the workers. It only reads the output."""
    plan = context.record.plan
    with closing(Listing(context)) as listing, closing(Inventory()) as inventory:
        place = open_place(context.queue.sources, plan.request.out, owner=plan.owner)
        if not plan.request.overwrite and (manifest := read_manifest(place)[0]):
            load_rows(place, manifest, inventory, context.lease.id)
        context.tally, context.setback = inventory.tally, None
        while context.going and not inventory.tally.listed:
            if not _list_more(listing, inventory):
                time.sleep(POLL_SECONDS)
            context.lease.check()

        window = Window(context, params)
        window.feed(inventory.sample(SAMPLE_INPUTS))
        spans: list[tuple[float, float]] = []
        errors: list[JobError] = []
        while context.going and window.in_flight and _length(spans) < SAMPLE_SECONDS:
            for ended in window.collect():
                spans.append((ended.started, ended.finished))
                errors += filter(None, [ended.error])
            time.sleep(POLL_SECONDS)
        if not context.going:
            return context.lease.status
        if errors and len(errors) == len(spans) >= SAMPLE_INPUTS:
            raise JobError(errors[0].code, f"each of the {len(spans)} inputs tried has failed: {errors[0]}")
        context.pace.sampled_rate = len(spans) / _length(spans) if len(errors) < len(spans) else None
        return "succeeded"


def _length(spans: list[tuple[float, float]]) -> float:
    """From the first claim, so that loading the model does not count."""
    return max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0
