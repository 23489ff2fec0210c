"""Each fault: how it is brought about, and what must hold while it lasts."""

import asyncio
import os
import signal
import time
from collections import defaultdict
from contextlib import contextmanager, suppress

import psutil

from tests.chaos.disks import filled
from tests.chaos.load import picture_of, until

RECOVERY_SECONDS = 15
REFUSAL_SECONDS = 15
PROBES = 16
TRIES = 8  # That a passing fault allows a job.
WINDOW = 64  # Two batches of the model `witness`.
FLOOD, HANGING = 400, 150

FAULTS = {}


def fault(target):
    """Faults with different targets may overlap. One whose target is None has the stage to itself."""

    def register(method):
        FAULTS[method.__name__] = target
        return method

    return register


@contextmanager
def frozen(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):  # A child that stood still for too long has been replaced.
            os.kill(pid, signal.SIGCONT)


class Faults:
    def __init__(self, rig, load, proxy, redis_proxy, chance):
        self._redis_proxy = redis_proxy
        self._rig, self._load, self._proxy, self._chance = rig, load, proxy, chance
        self._journal, self._lease = rig.journal, rig.settings.lease_seconds
        self.seconds = defaultdict(list)  # What was timed, by what it is.
        self.waits = []  # For each lone job, how many of a flood's jobs its worker ran before it.
        self.overlapping = False

    def _a_while(self, leases=1.5):
        return asyncio.sleep(self._chance.uniform(0.05, leases) * self._lease)

    def _check(self, holds, otherwise):
        if not holds:
            self._rig.problems.append(otherwise)

    def _timed(self, what, seconds, limit):
        if not self.overlapping:
            self.seconds[what].append(seconds)
            self._check(seconds <= limit, f"it took {seconds:.1f} s to {what}")

    async def _run(self, ticket, number):
        await until(lambda: len(self._journal.runs(ticket.name)) >= number, f"run {number} of {ticket.name}")
        return self._journal.runs(ticket.name)[number - 1]

    async def _release(self, *tickets):
        for ticket in tickets:
            self._journal.release(ticket.name)
        await until(lambda: all(ticket.done for ticket in tickets), "released jobs to end")

    async def _answers(self, kind):
        tickets = [self._load.send(kind) for _ in range(PROBES)]
        await until(lambda: all(ticket.first_answer for ticket in tickets), "the API to answer")
        return [ticket.first_answer for ticket in tickets]

    async def _expect_refusals(self, kind, when):
        answers = await self._answers(kind)
        self._check(all(x.status == 503 for x in answers), f"{when}, the API answered {[x.status for x in answers]}")
        self._timed(f"answer 503 {when}", max(x.seconds for x in answers), REFUSAL_SECONDS)

    async def _busy_child(self, module):
        """One that has just done a job, and so is not still loading."""
        run = await self._run(self._load.send("file"), 1)
        return self._chance.choice(self._worker(run).children(module))

    async def _job(self, ticket):
        return (await self._load.ask("GET", f"/v1/jobs/{ticket.id}", key=ticket.key)).body

    def _worker(self, run):
        return next(worker for worker in self._rig.workers if worker.process.pid == run.worker)

    @fault(None)
    async def kill_worker_and_time_recovery(self):
        tickets = [self._load.send(hold=True) for _ in range(8)]
        runs = [await self._run(ticket, 1) for ticket in tickets]
        await self._a_while(0.2)
        self._worker(runs[0]).kill()
        killed = time.time()
        again = [await self._run(x, 2) for x, run in zip(tickets, runs, strict=True) if run.worker == runs[0].worker]
        self._timed("run a dead worker's jobs again", max(run.began for run in again) - killed, RECOVERY_SECONDS)
        await self._release(*tickets)

    @fault(None)
    async def freeze_worker_past_its_lease(self):
        """It wakes with a finished job in hand, while another worker is in the middle of the same job."""
        ticket = self._load.send(hold=True)
        stale = await self._run(ticket, 1)
        with frozen(stale.worker):
            self._journal.release(stale.id)
            fresh = await self._run(ticket, 2)
        await asyncio.sleep(self._lease / 3)
        await self._release(ticket)
        runs = [run.id for run in self._journal.runs(ticket.name)]
        what = f"{ticket.name} had the runs {runs} and the result of {sorted(ticket.runs)}"
        self._check(ticket.runs == {fresh.id}, f"a worker that had lost its claim decided a job: {what}")

    @fault("worker")
    async def kill_worker(self):
        self._chance.choice(self._rig.workers).kill()

    @fault("worker")
    async def freeze_worker(self):
        with frozen(self._chance.choice(self._rig.workers).process.pid):
            await self._a_while()

    @fault("child")
    async def kill_model(self):
        (await self._busy_child("model_process")).kill()

    @fault("child")
    async def freeze_model(self):
        with frozen((await self._busy_child("model_process")).pid):
            await self._a_while()

    @fault("child")
    async def kill_decoder(self):
        with suppress(psutil.NoSuchProcess):
            (await self._busy_child("decoder_process")).kill()

    @fault("child")
    async def freeze_decoder(self):
        with frozen((await self._busy_child("decoder_process")).pid):
            await self._a_while()

    @fault("child")
    async def segfault_in_a_job(self):
        ticket = self._load.send(segfault=True)
        await until(lambda: ticket.done, "a job that crashes its model to fail")

    @fault("api")
    async def kill_api(self):
        self._rig.api.kill()

    @fault("api")
    async def freeze_api(self):
        with frozen(self._rig.api.process.pid):
            await self._a_while(0.7)

    @fault("dispatcher")
    async def kill_dispatchers(self):
        for dispatcher in self._rig.dispatchers:
            dispatcher.kill()

    @fault("dispatcher")
    async def freeze_dispatcher(self):
        with frozen(self._chance.choice(self._rig.dispatchers).process.pid):
            await self._a_while()

    @fault("redis")
    async def kill_redis(self):
        self._rig.redis_stays_down = True
        try:
            self._rig.valkey.process.stop()
            await asyncio.gather(self._a_while(), self._expect_refusals("text", "while Redis is down"))
        finally:
            self._rig.redis_stays_down = False

    @fault("redis")
    async def freeze_redis(self):
        with frozen(self._rig.valkey.process.pid):
            longer_than_a_lease = asyncio.sleep(1.1 * self._lease)
            await asyncio.gather(longer_than_a_lease, self._expect_refusals("text", "while Redis is frozen"))

    @fault(None)
    async def fill_redis_memory(self):
        """What was accepted must still be claimed, retried and committed, or nothing could ever be freed."""
        running, retrying = self._load.send(hold=True), self._load.send(stumble=True)
        await asyncio.gather(self._run(running, 1), self._run(retrying, 1))
        with self._rig.redis() as redis:
            redis.config_set("maxmemory", redis.info("memory")["used_memory"] // 4)
            try:
                await self._expect_refusals("text", "while Redis is at its memory limit")
                await self._release(running, retrying)
            finally:
                redis.config_set("maxmemory", 0)

    @fault("redis")
    async def fill_redis_disk(self):
        with filled(self._rig.redis_disk):
            await self._a_while()

    @fault(None)
    async def lose_redis_replies(self):
        """No job may be charged for them, so each has one attempt."""
        tickets, enough = [], self._redis_proxy.lost_claims + PROBES
        with self._redis_proxy.losing_replies():
            async with asyncio.timeout(120):
                while self._redis_proxy.lost_claims < enough:
                    tickets += [self._load.send() for _ in range(4)]
                    await asyncio.sleep(0.1)
            await self._a_while()
        await self._release(*tickets)
        charged = [x.name for x in tickets if (await self._job(x))["attempts"] != 1]
        self._check(not charged, f"lost replies cost {len(charged)} jobs an attempt: {charged[:5]}")

    @fault("scratch")
    async def fill_scratch_disk(self):
        with filled(self._rig.scratch):
            await self._a_while(0.7)

    @fault("store")
    async def store_errors(self):
        with self._proxy.misbehaving("refuse"):
            await asyncio.gather(self._a_while(0.7), self._expect_refusals("file", "while the store gives errors"))

    @fault("store")
    async def store_stalls(self):
        with self._proxy.misbehaving("stall"):
            refusals = asyncio.create_task(self._expect_refusals("file", "while the store is stalled"))
            await asyncio.sleep(1)
            if not self.overlapping:
                await self._run(self._load.send("large"), 1)
                began, texts = time.monotonic(), [self._load.send() for _ in range(PROBES)]
                await until(lambda: all(ticket.done for ticket in texts), "jobs that need no store")
                self._timed("finish text jobs while the store is stalled", time.monotonic() - began, REFUSAL_SECONDS)
            await refusals

    @fault("store")
    async def store_cuts_connections(self):
        with self._proxy.misbehaving("cut"):
            await self._a_while(0.7)

    @fault(None)
    async def store_stays_away(self):
        """For longer than a job's tries can last. Those with files meet a passing fault until it has gone."""
        tickets = [self._load.send(kind, stumble=True) for kind in ("file", "upload")]
        await until(lambda: all(ticket.id for ticket in tickets), "jobs with files to be accepted")
        with self._proxy.misbehaving("away"):
            tickets.append(self._load.send("large"))
            await asyncio.sleep(1.25 * 2 ** (TRIES - 1) * self._rig.settings.retry_seconds)
            for ticket in tickets:
                async with asyncio.timeout(120):
                    while (job := await self._job(ticket))["attempts"] <= TRIES and not job["finished_at"]:
                        await asyncio.sleep(0.2)
                self._check(not job["finished_at"], f"{ticket.name} did not wait for the store: {job['error']}")
                self._journal.release(ticket.name)
        await self._release(*tickets)

    @fault(None)
    async def another_key_floods_and_hangs(self):
        """First with jobs whose web server or bucket hangs, then also with jobs that keep every worker full."""
        load, s3 = self._load, self._rig.s3
        s3.client.put_object(Bucket=s3.bucket, Key="hangs/a.png", Body=picture_of(0))
        load.web_is_up.clear()
        try:
            with self._proxy.misbehaving("hang"):
                urls = [f"{load.web_url}/a.png", f"s3://{s3.bucket}/hangs/a.png"] * HANGING
                hanging = [load.send(key="loud", url=url, followed=False) for url in urls]
                await until(lambda: all(ticket.id for ticket in hanging), "hanging jobs to be accepted")
                await self._release(load.send(key="quiet"))
                tried = [x.name for x in hanging if (await self._job(x))["attempts"] > 1]
                self._check(not tried, "a lone job ended only after another key's downloads had timed out")
                await self._flood()
        finally:
            load.web_is_up.set()

    async def _flood(self):
        group, runs = f"flood{len(self.waits)}", self._journal.runs
        flood = [self._load.send(key="loud", hold=True, group=group, followed=False) for _ in range(FLOOD)]
        await until(lambda: all(ticket.id for ticket in flood), "a flood of jobs to be accepted")
        lone = self._load.send(key="quiet")
        await until(lambda: lone.id, "a lone job to be accepted")
        self._journal.release(group)
        its = await self._run(lone, 1)
        self.waits.append(sum(x.worker == its.worker and x.began < its.began for job in flood for x in runs(job.name)))
        self._check(self.waits[-1] <= WINDOW, f"a lone job waited for {self.waits[-1]} jobs of another key")
        await until(lambda: all(runs(ticket.name) for ticket in flood), "the flood to run")


def schedule(names, chance, overlap):
    """Rounds of one or two faults, without end. Every fault comes once before any comes again."""
    while True:
        deck = chance.sample(names, len(names))
        while deck:
            first = deck.pop()
            clash = {None, FAULTS[first], *(("worker", "child") if FAULTS[first] in ("worker", "child") else ())}
            others = [name for name in deck if FAULTS[name] not in clash]
            if FAULTS[first] and others and chance.random() < overlap:
                deck.remove(others[0])
                yield first, others[0]
            else:
                yield (first,)
