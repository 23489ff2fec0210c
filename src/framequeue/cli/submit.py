"""`framequeue submit`"""

import json
import os
import re
from pathlib import Path
from typing import Any

from framequeue.cli.pictures import ids_input, save_pictures
from framequeue.cli.render.jobs import print_job
from framequeue.cli.render.terminal import note, printable
from framequeue.client import Client
from framequeue.client.inputs import is_address, media_in
from framequeue.client.operations import INPUT_FAULTS
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.job import Job
from framequeue.schema.request import Input

Source = tuple[str, list[Path | Input]]  # A job's name and inputs.


def parse_params(pairs: list[str]) -> dict[str, Any]:
    params = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise SetupError(f"--param takes NAME=VALUE, not {pair!r}")
        try:
            value = json.loads(text, parse_constant=str)
        except ValueError:
            value = text
        params[name.strip()] = text if value == {} else value  # `{}` alone is a template.
    return params


def gather_sources(files: list[str], texts: list[str], *, together: str = "") -> list[Source]:
    """A job for each input or, under the name `together`, one for them all."""
    sources: list[Source] = []
    for name in files:
        if is_address(name):
            sources.append((name[:200], [Input(url=name)]))
        elif re.fullmatch(r"\[[-\d\s,]+\]", name) and not os.path.exists(name):  # noqa: PTH110  (it may be too long)
            sources.append((name[:20] + "...", [ids_input(name)]))
        elif Path(name).is_dir():
            sources += [(str(path), [path]) for path in media_in(Path(name))]
        else:
            sources.append((name, [Path(name)]))
    sources += [(text[:200], [Input(text=text)]) for text in texts]
    if together:
        return [(together, [given for _, inputs in sources for given in inputs])]
    if not sources:
        raise SetupError("nothing to submit: give a picture, a video, a folder that has some, an address or --text")
    return sources


def submit_all(
    client: Client, task: str, sources: list[Source], fields: dict[str, Any], *, wait: bool, as_json: bool, out: Path
) -> bool:
    """Whether every input succeeded or, without `wait`, was accepted."""
    jobs = []
    for name, inputs in sources:
        try:
            job = client.submit(task, *inputs, **fields, metadata={"source": printable(name)})
        except JobError as error:
            if error.code not in INPUT_FAULTS:
                hint = """; write a list as JSON, as in --param 'labels=["cat","dog"]'"""
                raise JobError(error.code, error.message + hint * ("valid list" in error.message)) from None
            note(f"{name}: not submitted: {error}")
            continue
        jobs.append((name, job))
        if not wait:
            print(job.model_dump_json() if as_json else job.id, flush=True)
    fine = len(jobs) == len(sources)
    if wait:
        for name, job in jobs:
            finished = _finished(client, job)
            print_job(name, finished, as_json=as_json)
            save_pictures(client, finished, out)
            fine &= finished.status == "succeeded"
    return fine


def _finished(client: Client, job: Job) -> Job:
    told = None

    def tell(job: Job) -> None:
        nonlocal told
        if job.waiting and job.waiting != told:
            note(told := job.waiting)

    return client.wait(job, watch=tell)
