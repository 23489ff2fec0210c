"""Takes jobs through faults on real processes, and accounts for each. Exits with 1 if a promise was broken."""

import argparse
import asyncio
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.chaos.accounting import account_for_batches, account_for_jobs, count_endings, settle
from tests.chaos.disks import get_own_mounts, mounted
from tests.chaos.faults import FAULTS, WINDOW, Faults, schedule
from tests.chaos.load import Load, until, until_ready
from tests.chaos.proxy import Proxy
from tests.chaos.redis_proxy import RedisProxy
from tests.chaos.rig import Rig, Role
from tests.chaos.witness import EVERY_JOB
from tests.support.batches import fill
from tests.support.s3_servers import S3Server

BATCH_INPUTS = 40
HANG_SECONDS = {"model_timeout": 12, "decode_timeout": 12}  # So that the longer freezes count as hangs.


async def bring_faults(options, rig, load, faults):
    """Each round starts a batch, for the faults to meet. Gives those, and how often each fault came."""
    chance, batches, brought, began = random.Random(options.seed), [], Counter(), time.monotonic()
    for names in schedule(options.only, chance, options.overlap):
        await until_ready(rig, load)
        if brought.total() >= options.faults and len(load.tickets) >= options.jobs:
            break
        out = f"s3://{rig.s3.bucket}/batches/{len(batches)}/"
        batch = {"source": rig.inputs.as_uri(), "out": out, "task": "witness", "format": "jsonl"}
        batches.append((await load.ask("POST", "/v1/batches", json=batch, headers={"Idempotency-Key": out})).body)
        await asyncio.sleep(chance.uniform(0.2, 1) * options.calm)
        print(f"{time.monotonic() - began:6.0f} s {len(load.tickets):7} jobs  {' + '.join(names)}", flush=True)
        faults.overlapping = len(names) > 1
        brought.update(names)
        ends = await asyncio.gather(*(getattr(faults, name)() for name in names), return_exceptions=True)
        rig.problems += [f"{name}: {end!r}" for name, end in zip(names, ends, strict=True) if end]
        if any(ends):  # The jobs that it was holding would never end.
            break
        await until(lambda: all(x.process is not x.killed for x in rig.roles), "the killed to be started again")
    return batches, brought


async def run(options, rig):
    s3 = S3Server(rig, "minio", "chaos")
    await (proxy := Proxy(s3.port, options.seed)).start()
    rig.use_store(s3, proxy.url)
    rig.roles.append(Role(rig, "worker-spared", "worker", "--model", "spared"))
    endings = count_endings(rig.start_valkey().settings)
    redis_proxy = RedisProxy(rig.valkey.url.removeprefix("unix://"), options.seed)
    rig.values["redis_url"] = redis_proxy.url
    rig.run_roles()
    colours = fill(rig.inputs, BATCH_INPUTS)
    async with Load.on(rig.url, options.seed) as load:
        for name in ("loud", "quiet"):
            key = {"name": name, "read": [f"s3://{s3.bucket}/hangs"]}
            load.secrets[name] = (await load.ask("POST", "/v1/keys", json=key)).body["secret"]
        long = load.send(model="spared", hold=True)
        (start, *_) = await until(lambda: rig.journal.runs(long.name), "the long job to start")
        sending = asyncio.create_task(load.keep_sending(options.rate))
        faults = Faults(rig, load, proxy, redis_proxy, random.Random(options.seed))
        batches, brought = await bring_faults(options, rig, load, faults)
        sending.cancel()
        rig.journal.release(EVERY_JOB)
        long_seconds = time.time() - start.began
        await settle(load)
        broken = await account_for_jobs(load, rig.journal, endings)
        broken["batches with a wrong output"] = await account_for_batches(load, s3, batches, colours)
    if (runs := len(rig.journal.runs(long.name))) != 1:
        rig.problems.append(f"the long job ran {runs} times")
    broken["other problems"] = rig.problems + [f"{count} times, {x}" for x, count in load.odd_answers.items()]

    tickets = load.tickets.values()
    print(f"\n{sum(bool(x.id) for x in tickets)} jobs and {len(batches)} batches met {brought.total()} faults.")
    print(f"{sum(len(rig.journal.runs(x.name)) > 1 for x in tickets)} jobs ran more than once.")
    print(f"Redis was heard to end {len(endings)}.")
    print(f"{sum(bool(x.deliveries) for x in tickets)} had webhooks. Answers by status: {dict(load.answers)}.")
    print(f"Runs of a job that lasted {long_seconds:.0f} s: {runs}.")
    print(f"Lost replies to claims that had taken jobs: {redis_proxy.lost_claims}.")
    print(f"Of another key's flood, a lone job waited for: {faults.waits}. A worker holds {WINDOW}.")
    for what, seconds in sorted(faults.seconds.items()):
        print(f"Seconds to {what}: median {median(seconds):.1f}, most {max(seconds):.1f}, of {len(seconds)}.")
    for what, cases in broken.items():
        print(f"{len(cases):6} {what}", *(f"         {case}" for case in cases[:20]), sep="\n")
    return not any(broken.values())


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="sets the order of the faults, and the mix of jobs")
    parser.add_argument("--jobs", type=int, default=100_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=100, help="at least this many")
    parser.add_argument("--rate", type=float, default=300, help="jobs a second")
    parser.add_argument("--calm", type=float, default=2, help="the most seconds between rounds of faults")
    parser.add_argument("--overlap", type=float, default=0.5, help="how likely a fault is to bring a second")
    parser.add_argument("--lease", type=float, default=10, help="in seconds; faults last up to one and a half")
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="FAULT")
    options = parser.parse_args()
    if not (has_disks := get_own_mounts()):
        print("This system allows no mount namespace, so the full disks are LEFT OUT.")
        options.only = [name for name in options.only if not name.endswith("_disk")]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    folder, lease = Path(tempfile.mkdtemp(prefix="framequeue-chaos-")), options.lease
    print(f"Seed {options.seed}. The logs are in {folder}, and stay there if the run fails.")
    rig = Rig(folder, lease_seconds=lease, retry_seconds=lease / 25, webhook_timeout=lease, **HANG_SECONDS)
    with ExitStack() as stack:
        for disk, megabytes in ((rig.redis_disk, 64 + options.jobs // 200), (rig.scratch, 32)) if has_disks else ():
            stack.enter_context(mounted(disk, megabytes))
        kept = asyncio.run(run(options, stack.enter_context(rig)))
    if kept:
        shutil.rmtree(folder)
    print("The promise held." if kept else "The promise was BROKEN.")
    sys.exit(not kept)


main()
