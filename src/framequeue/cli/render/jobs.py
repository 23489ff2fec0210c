"""Jobs and models as people read them."""

import json
from typing import Any

from framequeue.cli.render.terminal import printable
from framequeue.schema.job import Job
from framequeue.schema.workers import ModelInfo

SHOWN_LABELS = 5
SHOWN_NUMBERS = 4


def _label(row: dict[str, Any]) -> str:
    peak = f" (peak {row['peak']:.2g} at {row['peak_time']:.1f} s)" if row.get("peak_time") is not None else ""
    return f"{row['label']} {row['score']:.1%}{peak}"


def _describe(task: str, result: dict[str, Any]) -> str:
    if task == "classify":
        return " | ".join(", ".join(map(_label, ranking[:SHOWN_LABELS])) for ranking in result["labels"])
    if task == "embed":
        starts = (", ".join(f"{x:.4f}" for x in vector[:SHOWN_NUMBERS]) for vector in result["embeddings"])
        size = len(result["embeddings"][0])
        return " | ".join(f"[{start}, ...]" for start in starts) + f" ({size} numbers; --json prints them all)"
    if task in ("caption", "generate") and "text" in result:
        return str(result["text"]).strip() + (" [cut short]" if result.get("finish_reason") == "length" else "")
    if task == "score" and "scores" in result:
        ranking = sorted(result["scores"], key=lambda row: -row["logprob"])
        return ", ".join(f"{row['continuation']!r} {row['logprob']:.2f}" for row in ranking)
    return json.dumps({name: value for name, value in result.items() if name != "segments"}, ensure_ascii=False)


def print_job(name: str, job: Job, *, as_json: bool) -> None:
    if as_json:
        print(job.model_dump_json(), flush=True)
        return
    if job.result is None:
        reason = job.error.message if job.error else job.waiting
        lines = [f"{name}: {job.status}" + (f": {reason}" if reason else "")]
    else:
        lines = [f"{name}: {_describe(job.task, job.result)}"]
        lines += [f"  {x['start']:g}-{x['end']:g} s: {_describe(job.task, x)}" for x in job.result.get("segments", ())]
        if job.task == "generate":  # As the next turn takes them.
            lines += [f"  image_ids: {ids}".replace(", ", ",") for ids in job.result.get("image_ids", ())]
        lines += [f"  warning: {warning}" for warning in job.result.get("warnings", ())]
    print(*map(printable, lines), sep="\n", flush=True)


def print_models(models: list[ModelInfo], *, as_json: bool) -> None:
    if as_json:
        print(*(model.model_dump_json() for model in models), sep="\n")
        return
    from rich.console import Console
    from rich.table import Table

    table = Table("model", "tasks (* default)", "queued", "workers", box=None, pad_edge=False)
    for model in models:
        tasks = ", ".join(task + "*" * (task in model.default_for) for task in model.tasks)
        workers = "; ".join(f"{worker.device}: {printable(worker.detail)}" for worker in model.workers)
        table.add_row(model.name, tasks, str(model.queued), workers or "none")
    Console(markup=False, emoji=False).print(table)
