"""`framequeue batch` and `framequeue search`, and batches as people read them."""

import time
from datetime import datetime

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from framequeue.cli.render.terminal import note, printable
from framequeue.client import Client
from framequeue.schema.batch import Batch, Match
from framequeue.schema.formatting import byte_size, duration, shown_address

QUIET_SECONDS = 1.5  # A wait that is over sooner is not worth a word.
LINE_SECONDS = 30  # Between lines of progress, where there is no terminal for a bar.


def _clock(moment: datetime) -> str:
    local = moment.astimezone()
    days = (local.date() - datetime.now().date()).days
    return local.strftime("%H:%M" if days == 0 else "%a %H:%M" if 0 < days < 7 else "%Y-%m-%d %H:%M")


def _rate(rate: float) -> str:
    return f"{rate:,.1f}/s" if rate >= 1 else f"{60 * rate:.1f}/min"


def _progress(batch: Batch) -> str:
    words = [f"{batch.counts.total:,} of {batch.counts.total + batch.pending:,}{'' if batch.listed else '+'}"]
    words += [f"{batch.counts.failed:,} failed"] if batch.counts.failed else []
    if batch.rate and batch.seconds_left is not None and batch.expected_finish:
        words += [_rate(batch.rate), f"{duration(batch.seconds_left)} left", f"ends {_clock(batch.expected_finish)}"]
    return ", ".join(words)


def _deadline(batch: Batch) -> str | None:
    if not batch.finish_by or not (batch.at_risk or batch.workers_needed):
        return None
    need = f": that takes {batch.workers_needed} worker(s), and it has {batch.workers}" if batch.workers_needed else ""
    return f"{'at risk of missing' if batch.at_risk else 'on course for'} {_clock(batch.finish_by)}{need}"


def follow(client: Client, batch: Batch) -> Batch:
    """Shows a batch's progress until it ends or pauses, and returns it."""
    if not batch.dry_run:
        note(f"following {batch.id}; it goes on if you leave")
    console = Console(stderr=True)
    columns = (BarColumn(bar_width=24), TextColumn("{task.description}", markup=False))
    told: set[object] = set()
    waited_since = last_line = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def show(batch: Batch) -> None:
            nonlocal last_line, waited_since
            total = batch.counts.total + batch.pending if batch.listed else None
            bar.update(task, description=_progress(batch), completed=batch.counts.total, total=total)
            if not console.is_terminal and time.monotonic() - last_line > LINE_SECONDS:
                note(_progress(batch))
                last_line = time.monotonic()
            if not batch.waiting:
                waited_since = time.monotonic()
            elif batch.waiting not in told and time.monotonic() - waited_since > QUIET_SECONDS:
                told.add(batch.waiting)
                note(batch.waiting)
            if (outlook := _deadline(batch)) and (batch.at_risk, batch.workers) not in told and not batch.dry_run:
                told.add((batch.at_risk, batch.workers))
                note(outlook)

        return client.wait_batch(batch, watch=show)


def _estimate(batch: Batch) -> list[str]:
    lines = [f"dry run: {batch.pending:,} inputs to do, {byte_size(batch.bytes)}; {batch.counts.reused:,} to reuse"]
    if batch.rate and batch.seconds_left is not None:
        workers = f"{batch.workers} worker(s) at {_rate(batch.rate)}"
        lines.append(f"about {duration(batch.seconds_left)} with {workers}, from a small sample")
    elif batch.pending:
        lines.append("the time is unknown: no input of the sample succeeded")
    return lines


def _account(batch: Batch) -> list[str]:
    counts = batch.counts
    if not batch.finished_at:
        return [f"{batch.id}: {batch.status}: {_progress(batch)}"]
    outcomes = f"{counts.succeeded:,} succeeded, {counts.reused:,} reused, {counts.failed:,} failed"
    status = "finished with failures" if batch.status == "succeeded" and counts.failed else batch.status
    lines = [f"{batch.id}: {status}: {counts.total:,} inputs: {outcomes}"]
    lines += [f"{batch.pending:,} were not done"] if batch.pending else []
    return lines + ([] if batch.error else [f"results and report.html are in {shown_address(batch.out)}"])


def _by_name(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda pair: -pair[1]))


def print_batch(batch: Batch, *, as_json: bool) -> None:
    if as_json:
        print(batch.model_dump_json(), flush=True)
        return
    first, *rest = _estimate(batch) if batch.dry_run and batch.status == "succeeded" else _account(batch)
    kept = "kept" if batch.prune else "kept until --prune"
    dropped = "would be dropped" if batch.dry_run else "were dropped"
    details = [
        batch.error and batch.error.message,
        batch.waiting,
        _deadline(batch),
        batch.failures and f"failed: {_by_name(batch.failures)}; errors.jsonl has each",
        batch.outdated and f"{batch.outdated:,} of those keep the rows of an earlier version",
        batch.passed_over and f"passed over: {_by_name(batch.passed_over)}",
        batch.moved and f"{batch.moved:,} have moved, and keep their rows",
        batch.gone and f"{batch.gone:,} have gone from the source; their rows are {kept}",
        batch.pruned and f"{batch.pruned:,} had gone from the source, and their rows {dropped}",
        batch.unchecked and f"{batch.unchecked:,} could not be checked for changes; their rows are kept",
        batch.status == "paused" and f"`framequeue resume {batch.id}` goes on",
    ]
    print(printable(first), *(f"  {printable(str(line))}" for line in details + rest if line), sep="\n", flush=True)


def print_batches(batches: list[Batch], *, as_json: bool) -> None:
    for batch in batches:
        line = f"{batch.id}  {batch.status:9}  {batch.task} {shown_address(batch.source)}: {_progress(batch)}"
        print(batch.model_dump_json() if as_json else printable(line))


def _timestamp(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{tenths / 10:04.1f}"


def print_matches(matches: list[Match], *, as_json: bool) -> None:
    for match in matches:
        moment = "" if match.start is None else f"  {_timestamp(match.start)}-{_timestamp(match.end or 0)}"
        line = f"{match.score:.3f}  {shown_address(match.uri)}{moment}"
        print(match.model_dump_json() if as_json else printable(line))
