"""One go at a batch: read what the output has, list the source, and do the difference."""

import heapq
import random
import time
from collections.abc import Iterator
from contextlib import closing

from framequeue.dispatcher.breaker import Breaker
from framequeue.dispatcher.context import Context
from framequeue.dispatcher.digests import Digester, Input, is_worth_reading
from framequeue.dispatcher.inventory import Inventory, Refusal
from framequeue.dispatcher.listing import Listing
from framequeue.dispatcher.output import Output
from framequeue.dispatcher.report import write_report
from framequeue.dispatcher.results import Results
from framequeue.dispatcher.reuse import Reuser
from framequeue.dispatcher.window import Window
from framequeue.jobs.batch import BatchStatus
from framequeue.jobs.errors import JobError
from framequeue.models import Params
from framequeue.store.outputs.manifest import read_manifest

POLL_SECONDS = 0.05
# While the workers have plenty to do, looking often only takes a laptop's cores from the model.
STOCKED, STOCKED_POLL_SECONDS = 32, 0.25
SAMPLE_INPUTS, SAMPLE_SECONDS = 32, 30
REUSED_AT_ONCE = 256  # Each may be a long video's rows, which are all in memory at the next save.


def run(context: Context, params: Params) -> BatchStatus:
    """Gives the status that it stopped for, which is `running` if the dispatcher is leaving."""
    sources, owner, segmented = context.sources(), context.record.plan.owner, bool(params.segment_seconds)
    # The source comes first, so that a list that cannot be read costs the output nothing.
    with (
        closing(Listing(context)) as listing,
        closing(Inventory(lambda found: is_worth_reading(found.uri, found.size, segmented=segmented))) as inventory,
        closing(Output(context, inventory, params)) as output,
        closing(Digester(sources, owner=owner, segmented=segmented)) as digester,
    ):
        context.tally, context.setback = inventory.tally, None
        window, breaker = Window(context, params, output.manifest.settings), Breaker(context.record.resumed_from)
        reuser = Reuser(inventory, sources, owner=owner)
        while context.going and not inventory.complete:
            busy = _list_more(listing, inventory)
            busy |= _feed(digester.take(window.room), reuser, window, output)
            digester.add(inventory.next_inputs(context.settings.batch_window - digester.held))
            busy |= _collect(context, window, output, inventory, breaker)
            output.save_if_due()
            if not busy:
                time.sleep(STOCKED_POLL_SECONDS if len(window.in_flight) > STOCKED else POLL_SECONDS)

        status = "succeeded" if inventory.complete and context.lease.status == "running" else context.lease.status
        if status == "running":
            return status  # What has ended stays in Redis for the next dispatcher.
        while _collect(context, window, output, inventory, breaker):
            pass
        _close(context, output, inventory, status)
        return status


def _close(context: Context, output: Output, inventory: Inventory, status: BatchStatus) -> None:
    output.save(final=True)
    try:
        if status == "succeeded":
            output.conclude()
    except Refusal as refusal:
        write_report(context, output, inventory, "failed", refusal)
        output.save_manifest("failed")
        raise
    write_report(context, output, inventory, status)
    output.save_manifest(status)


def _list_more(listing: Listing, inventory: Inventory) -> bool:
    """Whether more is ready."""
    if not inventory.tally.listed:
        if (page := listing.next_page()) is None:
            inventory.end_listing()
        else:
            inventory.add(page)
            return bool(page)
    return False


def _feed(inputs: list[Input], reuser: Reuser, window: Window, output: Output) -> bool:
    """Whether any needed no worker, so that more can follow at once."""
    unknown = []
    for start in range(0, len(inputs), REUSED_AT_ONCE):
        reuses, rest = reuser.split(inputs[start : start + REUSED_AT_ONCE])
        output.reuse(reuses)
        unknown += rest
    window.feed(unknown)
    return len(unknown) < len(inputs)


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
    request = context.record.plan.request
    with closing(Listing(context)) as listing, closing(Inventory()) as inventory:
        place = context.open_output()
        if not request.overwrite and (manifest := read_manifest(place)[0]):
            Results(place, manifest, inventory, context.lease.id)
        context.tally, context.setback = inventory.tally, None
        while context.going and not inventory.tally.listed:
            if not _list_more(listing, inventory):
                time.sleep(POLL_SECONDS)
            context.lease.check()
        sample = heapq.nsmallest(SAMPLE_INPUTS, _to_compute(context, inventory, params), key=lambda _: random.random())
        if request.prune and context.going:
            inventory.prune(force=request.force)

        window = Window(context, params)
        window.feed(sample)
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


def _to_compute(context: Context, inventory: Inventory, params: Params) -> Iterator[Input]:
    """The inputs that a real run would not reuse. Only a file of the size of one that has rows is read."""
    sources, owner, sizes = context.sources(), context.record.plan.owner, inventory.written_sizes()
    reuser = Reuser(inventory, sources, owner=owner)
    with closing(Digester(sources, owner=owner, segmented=bool(params.segment_seconds))) as digester:
        while context.going and (inputs := inventory.next_inputs(context.settings.batch_window)):
            for_digests = [given for given in inputs if given.size in sizes or given.uri.startswith("s3:")]
            yield from set(inputs).difference(for_digests)
            digester.add(for_digests)
            while context.going and digester.held:
                if not (digested := digester.take(digester.held)):
                    time.sleep(POLL_SECONDS)
                    context.lease.check()
                yield from reuser.split(digested)[1]


def _length(spans: list[tuple[float, float]]) -> float:
    """From the first claim, so that loading the model does not count."""
    return max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0
