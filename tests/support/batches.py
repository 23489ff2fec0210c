"""Sources for batches, and their outputs as users read them."""

import json
from pathlib import Path

import pyarrow.dataset

from tests.support.inputs import picture
from tests.support.servers import eventually

BATCH_CATALOG = Path(__file__).with_name("batch_catalog.toml")


def colour(number):
    return [1 + number % 250, number // 250, 9]


def fill(folder, count):
    """Pictures whose colours say which they are. Gives each address's colour."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / f"{number:04}.png").write_bytes(picture(colour(number), (4, 4)))
    return {(folder / f"{number:04}.png").as_uri(): colour(number) for number in range(count)}


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def rows(out):
    return pyarrow.dataset.dataset(out / "results").to_table().to_pylist()


def colours(out):
    """Each address's colour. An address that has two rows fails the test."""
    found = rows(out)
    by_address = {row["uri"]: row["colour"] for row in found}
    assert len(by_address) == len(found)
    return by_address


def manifest(out):
    return json.loads((out / "manifest.json").read_text())


def counts(succeeded=0, failed=0, reused=0):
    return {"succeeded": succeeded, "failed": failed, "reused": reused, "total": succeeded + failed + reused}


def lines(log):
    return log.read_text().splitlines() if log.exists() else []


class Batches:
    """Batches through an API. A place is a path or an address."""

    def __init__(self, api):
        self.api = api

    def post(self, source, out, task="describe", headers=None, **fields):
        source, out = (place.as_uri() if isinstance(place, Path) else place for place in (source, out))
        return self.api.post("/v1/batches", json={"source": source, "out": out, "task": task} | fields, headers=headers)

    def start(self, source, out, **fields):
        reply = self.post(source, out, **fields)
        assert reply.status_code == 202, reply.text
        return reply.json()

    def get(self, batch):
        return self.api.get(f"/v1/batches/{batch['id']}").json()

    def until(self, batch, check, seconds=60):
        """The batch, once `check` holds for it. While Redis is away there is none to check."""
        return eventually(lambda: "id" in (now := self.get(batch)) and check(now) and now, seconds)

    def finished(self, batch, seconds=60):
        return self.until(batch, lambda now: now["finished_at"], seconds)

    def run(self, source, out, **fields):
        return self.finished(self.start(source, out, **fields))

    def steer(self, batch, action):
        return self.api.post(f"/v1/batches/{batch['id']}/{action}").raise_for_status().json()


def written_text(out):
    """All that an output holds."""
    return str(rows(out)) + "".join(path.read_text() for path in out.iterdir() if path.is_file())
