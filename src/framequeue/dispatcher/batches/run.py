"""One run of a batch: read what the output has, list the source, and compute the difference."""

import heapq
import random
import time
from collections.abc import Iterator
from contextlib import closing

from framequeue.dispatcher.batches.circuit_breaker import CircuitBreaker
from framequeue.dispatcher.batches.context import Context
from framequeue.dispatcher.batches.digests import Digester, SourceFile, is_worth_reading
from framequeue.dispatcher.batches.inventory import Inventory, Refusal
from framequeue.dispatcher.batches.job_window import JobWindow
from framequeue.dispatcher.batches.listing import Listing
from framequeue.dispatcher.batches.output_writer import OutputWriter
from framequeue.dispatcher.batches.part_writer import PartWriter
from framequeue.dispatcher.batches.report import write_report
from framequeue.dispatcher.batches.reuse import Reuser
from framequeue.models import Params
from framequeue.outputs.manifest import read_manifest
from framequeue.schema.batch import BatchStatus
from framequeue.schema.errors import JobError

POLL_SECONDS = 0.05
# While the workers have plenty to do, looking often only takes a laptop's cores from the model.
STOCKED, STOCKED_POLL_SECONDS = 32, 0.25
SAMPLE_INPUTS, SAMPLE_SECONDS = 32, 30
REUSED_AT_ONCE = 256  # Each may be a long video's rows, which are all in memory at the next save.


def run(context: Context, params: Params) -> BatchStatus:
    """Returns the status that it stopped for, which is `running` if the dispatcher is leaving."""
    sources, owner, segmented = context.sources(), context.record.plan.owner, params.is_segmented
    # The source comes first, so that a list that cannot be read costs the output nothing.
    with (
        closing(Listing(context)) as listing,
        closing(Inventory(lambda found: is_worth_reading(found.uri, found.size, segmented=segmented))) as inventory,
        closing(OutputWriter(context, inventory, params)) as output,
        closing(Digester(sources, owner=owner, segmented=segmented)) as digester,
    ):
        context.tally, context.setback = inventory.tally, None
        window, breaker = (
            JobWindow(context, params, output.manifest.settings),
            CircuitBreaker(context.record.resumed_from),
        )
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


def _close(context: Context, output: OutputWriter, inventory: Inventory, status: BatchStatus) -> None:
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
    """Adds a page of the listing to the inventory. Returns whether more is ready."""
    if not inventory.tally.listed:
        if (page := listing.next_page()) is None:
            inventory.end_listing()
        else:
            inventory.add(page)
            return bool(page)
    return False


def _feed(inputs: list[SourceFile], reuser: Reuser, window: JobWindow, output: OutputWriter) -> bool:
    """Whether any needed no worker, so that more can follow at once."""
    unknown = []
    for start in range(0, len(inputs), REUSED_AT_ONCE):
        reuses, rest = reuser.split(inputs[start : start + REUSED_AT_ONCE])
        output.reuse(reuses)
        unknown += rest
    window.feed(unknown)
    return len(unknown) < len(inputs)


def _collect(
    context: Context, window: JobWindow, output: OutputWriter, inventory: Inventory, breaker: CircuitBreaker
) -> bool:
    """Passes the inputs that have ended to the output. Returns whether more are ready."""
    for ended in window.collect():
        is_news = not inventory.failed_before(ended.input.uri)
        inventory.end(ended.input.uri, ended.error)
        output.add(ended)
        if is_news and (cause := breaker.note(ended.error, inventory.tally)):
            context.lease.pause(cause)
    return window.more_ended


def dry_run(context: Context, params: Params) -> BatchStatus:
    """A dry run: the whole listing, and a sample through the workers. It only reads the output."""
    request = context.record.plan.request
    with closing(Listing(context)) as listing, closing(Inventory()) as inventory:
        location = context.open_output()
        if not request.overwrite and (manifest := read_manifest(location)[0]):
            PartWriter(location, manifest, inventory, context.lease.id)
        context.tally, context.setback = inventory.tally, None
        while context.going and not inventory.tally.listed:
            if not _list_more(listing, inventory):
                time.sleep(POLL_SECONDS)
            context.lease.check()
        sample = heapq.nsmallest(SAMPLE_INPUTS, _to_compute(context, inventory, params), key=lambda _: random.random())
        if request.prune and context.going:
            inventory.prune(force=request.force)

        window = JobWindow(context, params)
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
        context.forecaster.sampled_rate = len(spans) / _length(spans) if len(errors) < len(spans) else None
        return "succeeded"


def _to_compute(context: Context, inventory: Inventory, params: Params) -> Iterator[SourceFile]:
    """The inputs that a real run would not reuse. Only a file of the size of one that has rows is read."""
    sources, owner, sizes = context.sources(), context.record.plan.owner, inventory.written_sizes()
    reuser = Reuser(inventory, sources, owner=owner)
    with closing(Digester(sources, owner=owner, segmented=params.is_segmented)) as digester:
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
