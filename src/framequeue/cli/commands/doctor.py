"""`framequeue doctor`"""

import json
from typing import Annotated

import typer

from framequeue.cli.commands.options import Data, Json, Key, Url, read_settings


def doctor(
    out: Annotated[str | None, typer.Option(help="Also try s3://BUCKET/PREFIX as a batch's output.")] = None,
    url: Url = None,
    key: Key = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Check this set-up, and say how to mend it. It looks at Redis, storage, devices, models and workers."""
    from framequeue.cli.doctor import examine
    from framequeue.cli.render.terminal import printable
    from framequeue.logs import redact

    faults = 0
    for finding in examine(read_settings(url=url, key=key, data=data), out):
        faults += finding.level == "fault"
        said = finding._replace(text=redact(finding.text))  # People paste this where others read it.
        if as_json:
            print(json.dumps(said._asdict()), flush=True)
            continue
        print(f"{said.level:5}  {said.area:8}  {printable(said.text)}", flush=True)
        if said.advice:
            print(f"{'':17}-> {printable(said.advice)}")
    if not as_json:
        print(f"{faults} fault(s)" if faults else "no faults")
    raise typer.Exit(bool(faults))
