"""report.html: one page that needs nothing else."""

import base64
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import orjson

from framequeue.dispatcher.batches.context import Context
from framequeue.dispatcher.batches.inventory import Inventory
from framequeue.dispatcher.batches.output_writer import OutputWriter
from framequeue.models.interface import evenly
from framequeue.outputs import parts
from framequeue.outputs.manifest import REPORT
from framequeue.schema.batch import BatchStatus, Effort
from framequeue.schema.errors import JobError
from framequeue.schema.formatting import byte_size, duration, shown_address
from framequeue.state.thumbnails import ThumbnailTask
from framequeue.tasks.batches import readable_url

SAMPLES, SAMPLED_PARTS, EXAMPLES = 8, 4, 5
PLOT_STEPS, INPUTS_A_STEP = 80, 10
THUMBNAIL_SIZE, THUMBNAILS_SECONDS = 240, 30
BUSY = 0.6
STAGES = ("list", "fetch", "decode", "model", "write")


def write_report(
    context: Context, output: OutputWriter, inventory: Inventory, status: BatchStatus, refusal: JobError | None = None
) -> None:
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters.update(bytes=byte_size, duration=duration, address=shown_address, number="{:,}".format)
    effort, tally = context.forecaster.effort, inventory.tally
    causes = sorted(tally.failures.items(), key=lambda cause: -cause[1])
    record = context.current_record()
    page = pages.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        batch=record.batch,
        error=refusal or record.batch.error,
        recipe=record.plan.recipe,
        status=status,
        tally=tally,
        now=datetime.now(UTC),
        causes=[(code, count, list(islice(inventory.failures(code), EXAMPLES))) for code, count in causes],
        plot=_plot(effort),
        stages={stage: effort.stages.get(stage, 0) for stage in STAGES},
        bottleneck=bottleneck(effort),
        model_busy=_model_busy(effort),
        samples=_samples(context, output, inventory),
    )
    context.lease.check()
    output.location.write(REPORT, BytesIO(page.encode(errors="replace")))


def _model_busy(effort: Effort) -> float:
    model = effort.stages.get("model", 0)
    return model and model / max(model, effort.worker_seconds)


def bottleneck(effort: Effort) -> str | None:
    """Many inputs are fetched and decoded at once, so those sums decide only if the model had time to spare."""
    if not effort.history:
        return None
    return "model" if _model_busy(effort) >= BUSY else max(effort.stages, key=lambda stage: effort.stages[stage])


def _plot(effort: Effort) -> dict[str, Any] | None:
    """Steps are wide enough to hold several inputs each, or a slow batch would look like a comb."""
    if not (history := effort.history):
        return None
    steps = max(1, min(PLOT_STEPS, sum(history) // INPUTS_A_STEP))
    width = -(-len(history) // steps)
    groups = [history[at : at + width] for at in range(0, len(history), width)]
    rates = [60 * sum(group) / (len(group) * effort.step_seconds) for group in groups]
    return {"rates": rates, "top": max(rates), "seconds": len(history) * effort.step_seconds}


def _spread(things: list[Any], most: int) -> list[Any]:
    return evenly(things, min(most, len(things)))


def _samples(context: Context, output: OutputWriter, inventory: Inventory) -> list[dict[str, Any]]:
    chosen, rows = _spread(output.manifest.parts, SAMPLED_PARTS), []
    for part in chosen:
        if contents := parts.read_part(output.location, part.name):
            rows += _spread(list({row["uri"]: row for row in contents.rows}.values()), SAMPLES // len(chosen))
    owner, sources = context.record.plan.owner, context.queue.sources.for_key(context.key())
    deadline = time.monotonic() + THUMBNAILS_SECONDS

    def thumbnail(row: parts.Row) -> str:
        """In base64, or "" if it cannot be had."""
        with suppress(JobError):
            sources.check(row["uri"], owner=owner)  # Whoever can write to the output can put any address in a row.
            version = re.sub(r"\s", "", row["version"] or "")
            url = readable_url(inventory.url_of(row["uri"]) or row["uri"], version, owner)
            task = ThumbnailTask(url=url, size=THUMBNAIL_SIZE, start=row["start"] or 0, end=row["end"])
            return base64.b64encode(context.thumbnails.make(task)).decode() if time.monotonic() < deadline else ""
        return ""

    return [row | {"thumbnail": thumbnail(row), "summary": _summary(row)} for row in rows]


def _summary(row: parts.Row) -> str:
    match row:
        case {"text": str(text)}:
            return text
        case {"labels": [{"label": str(), "score": float()}, *_] as labels}:
            return ", ".join(f"{x['label']} {x['score']:.0%}" for x in labels[:3])
        case {"embedding": vector} if hasattr(vector, "__len__"):
            return f"a vector of {len(vector)} numbers"
    result = {name: value for name, value in row.items() if name not in parts.BASE.names}
    return orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY).decode()
