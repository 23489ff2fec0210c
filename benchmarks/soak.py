"""An hour of light load with a short retention: does anything grow?

python -m benchmarks.soak [MINUTES]
"""

import asyncio
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from tests.chaos.accounting import settle
from tests.chaos.load import Load, until_ready
from tests.chaos.rig import Rig
from tests.support.s3_servers import S3Server

RATE = 50
RETENTION_SECONDS = 120
RESULT_BYTES = 4 * 2**20  # Less than a retention's jobs take, so that some move to the store.
SECONDS_BETWEEN_SAMPLES = 20
PARTS = 6


def sample(rig):
    """A worker's figures include its children's."""
    with rig.redis() as redis:
        found = {"Redis, MB in use": redis.info("memory")["used_memory"] / 1e6, "Redis, keys": redis.dbsize()}
    temporary = len(list(rig.scratch.rglob("*")))
    for name, pid in [(role.name, role.process.pid) for role in rig.roles] + [("valkey", rig.valkey.process.pid)]:
        memory = files = 0
        for process in [parent := psutil.Process(pid), *parent.children()]:
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                memory += process.memory_info().rss / 1e6
                files += len(links := list(Path(f"/proc/{process.pid}/fd").iterdir()))
                temporary += sum(link.readlink().is_relative_to(rig.scratch) for link in links)
        found |= {f"{name}, MB": memory, f"{name}, open files": files}
    pages = rig.s3.client.get_paginator("list_objects_v2").paginate(Bucket=rig.s3.bucket, Prefix="store/")
    sizes = [entry["Size"] for page in pages for entry in page.get("Contents", ())]
    return found | {"temporary files": temporary, "stored files": len(sizes), "stored MB": sum(sizes) / 1e6}


async def abandon_uploads(load):
    while True:
        await load.upload(os.urandom(10_000))
        await asyncio.sleep(2)


async def soak(rig, minutes):
    rig.use_store(s3 := S3Server(rig, "minio", "soak"), s3.url)
    rig.run_roles()
    parts = defaultdict(lambda: defaultdict(list))
    async with Load.on(rig.url, seed=1) as load:
        await until_ready(rig, load)
        tasks = [asyncio.create_task(load.keep_sending(RATE, 1)), asyncio.create_task(abandon_uploads(load))]
        began = time.monotonic()
        while (share := (time.monotonic() - began) / (60 * minutes)) < 1:
            for name, value in (found := await asyncio.to_thread(sample, rig)).items():
                parts[name][int(share * PARTS)].append(value)
            print(f"{share * minutes:5.1f} min:", *(f"{x:.0f}" for x in found.values()), file=sys.stderr, flush=True)
            await asyncio.sleep(SECONDS_BETWEEN_SAMPLES)
        for task in tasks:
            task.cancel()
        await settle(load)
    tickets = load.tickets.values()
    good = sum(x.statuses == {"succeeded"} and not x.wrong and x.webhook == bool(x.deliveries) for x in tickets)
    print(f"{good} of {len(tickets)} jobs were right. Answers: {dict(load.answers)}. Problems: {rig.problems}.")
    print(f"{'median, up to minute':28}", *(f"{minutes * (part + 1) / PARTS:8.0f}" for part in range(PARTS)))
    for name, values in parts.items():
        print(f"{name:28}", *(f"{median(part):8.1f}" for part in values.values()))


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    settings = {"retention_seconds": RETENTION_SECONDS, "result_bytes": RESULT_BYTES}
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder), **settings) as rig:
        asyncio.run(soak(rig, float(sys.argv[1]) if sys.argv[1:] else 60))
