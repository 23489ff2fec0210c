"""report.html: one page that needs nothing else."""

import asyncio
import base64
import re
from contextlib import suppress
from datetime import UTC, datetime
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import orjson
from redis import RedisError

from framequeue.dispatcher.context import Context
from framequeue.dispatcher.inventory import Inventory
from framequeue.dispatcher.output import Output
from framequeue.jobs.batch import BatchStatus, Effort
from framequeue.jobs.errors import JobError
from framequeue.jobs.wording import byte_size, duration, shown_address
from framequeue.models.interface import evenly
from framequeue.store.outputs import parts
from framequeue.store.outputs.manifest import REPORT
from framequeue.store.previews import Order, order_preview
from framequeue.tasks.batches import readable_url

SAMPLES, SAMPLED_PARTS, EXAMPLES = 8, 4, 5
PLOT_STEPS, INPUTS_A_STEP = 80, 10
THUMBNAIL_SIZE = 240
BUSY = 0.6
STAGES = ("list", "fetch", "decode", "model", "write")


def write_report(
    context: Context, output: Output, inventory: Inventory, status: BatchStatus, refusal: JobError | None = None
) -> None:
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters.update(bytes=byte_size, duration=duration, address=shown_address, number="{:,}".format)
    effort, tally = context.pace.effort, inventory.tally
    causes = sorted(tally.failures.items(), key=lambda cause: -cause[1])
    record = context.queue.batches.get(context.lease.id) or context.record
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
    output.place.write(REPORT, BytesIO(page.encode(errors="replace")))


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


def _samples(context: Context, output: Output, inventory: Inventory) -> list[dict[str, Any]]:
    chosen, rows = _spread(output.manifest.parts, SAMPLED_PARTS), []
    for part in chosen:
        if contents := parts.read_part(output.place, part.name):
            rows += _spread(list({row["uri"]: row for row in contents.rows}.values()), SAMPLES // len(chosen))
    plan = context.record.plan
    sources = context.queue.sources.for_key(context.queue.keys.live(plan.key))

    async def thumbnail(row: parts.Row) -> str:
        """In base64, or "" if it cannot be had."""
        with suppress(JobError, RedisError):
            sources.check(row["uri"], owner=plan.owner)  # Whoever can write to the output can put any address in a row.
            url = readable_url(
                inventory.url_of(row["uri"]) or row["uri"], re.sub(r"\s", "", row["version"] or ""), plan.owner
            )
            order = Order(url=url, size=THUMBNAIL_SIZE, start=row["start"] or 0, end=row["end"])
            return base64.b64encode(await order_preview(context.settings, order)).decode()
        return ""

    async def thumbnails() -> list[str]:
        return await asyncio.gather(*map(thumbnail, rows))

    pairs = zip(rows, asyncio.run(thumbnails()), strict=True)
    return [row | {"thumbnail": picture, "summary": _summary(row)} for row, picture in pairs]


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
