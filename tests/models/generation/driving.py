"""Runs a model in this process, as its worker would."""

import tempfile
from pathlib import Path

from framequeue.backends.cpu.engines import EXPORTED, OnnxRuntime, export
from framequeue.backends.devices import open_backend
from framequeue.catalog import Entry
from framequeue.models import Frames, Request, Unfinished, sample_pictures
from framequeue.settings import Settings


def _unquantised_graph(name, step, key):
    with tempfile.TemporaryDirectory() as folder:
        export(step.trace, Path(folder, EXPORTED))
        return OnnxRuntime("", EXPORTED).open_step(Path(folder), 1)


def load(class_path, source, *, graph=False, **changes):
    """With `graph`, its decoder is the traced step in fp32, which must be as exact as torch."""
    fields = {"name": "tested", "class": class_path, "source": str(source), "home": Path(__file__).parent}
    entry = Entry.model_validate(fields | {"precision": "exact"} | changes)
    model = entry.import_class()(entry)
    model.backend = open_backend(entry, Settings(), lambda step: None)
    if graph:
        model.backend.compile_step = _unquantised_graph
    model.load(model.backend)
    return model


def picture(model, number=0):
    size = (84, 56) if model.keeps_shape else model.size
    return Frames("image", sample_pictures(size, 8)[number][None], None)


def clip(model, frames=4):
    size = (84, 56) if model.keeps_shape else model.size
    return Frames("video", sample_pictures(size, frames), [0.5 + x for x in range(frames)], (0, frames))


def prepare(model, *shown, task="caption", **params):
    return model.prepare(Request(task, model.tasks[task](**params), list(shown)))


def finish(model, jobs, every=0, drafts=None):
    """The results, with a job joining at every so many steps."""
    results, waiting, running, step = {}, list(jobs), [], 0
    while waiting or running:
        while waiting and step >= every * (len(jobs) - len(waiting)):
            running.append(waiting.pop(0))
        for job, reply in zip(list(running), model.run(running) if running else [], strict=True):
            if not isinstance(reply, Unfinished):
                results[job] = reply
                running.remove(job)
            elif drafts is not None:
                drafts.append(reply.text)
        step += 1
    return [results[job] for job in jobs]


def answer(model, *shown, **params):
    return finish(model, [prepare(model, *shown, **params)])[0]
