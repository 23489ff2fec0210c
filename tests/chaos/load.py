"""A careful client, which keeps all that it is told about each job, and a web server for its pictures and webhooks."""

import asyncio
import random
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import aiohttp
import orjson
from aiohttp import web

from tests.support.inputs import picture

MOST_IN_FLIGHT = 200
LARGE = 70_000  # A result of this size goes to the store.
SHARES = {"text": 93, "file": 4, "upload": 1, "large": 2}
WEBHOOK_SHARE = 0.1
FOLLOWED_SHARE = 0.2  # The rest are read only at the end, which spares the cores.


class Answer(NamedTuple):
    status: int
    retry_after: str | None
    seconds: float
    body: dict


@dataclass(eq=False, slots=True)
class Ticket:
    name: str
    kind: str
    params: dict
    webhook: bool
    shows: str | list[int]  # What its model must see.
    key: str | None = None  # None for the operator.
    url: str | None = None  # Where its picture is.
    id: str | None = None  # Once it has been accepted.
    first_answer: Answer | None = None
    done: bool = False  # Nobody waits for it any more.
    statuses: set = field(default_factory=set)  # Each ending that was reported for it, by any route,
    runs: set = field(default_factory=set)  # and the run that each result came from.
    wrong: str | None = None
    deliveries: set = field(default_factory=set)

    def told(self, job):
        self.statuses.add(job["status"])
        if result := job.get("result"):
            self.runs.add(result["run"])
            if (result["seen"], len(result["padding"])) != (self.shows, self.params.get("padding", 0)):
                self.wrong = f"its result shows {result['seen']}"
        elif job["status"] != "succeeded":
            self.wrong = f"{job['status']}: {job['error']}"


@cache
def picture_of(red):
    return picture((red, 7, 7), (4, 4))


class Load:
    def __init__(self, url, seed, session):
        self.tickets = {}
        self.answers = Counter()  # By status.
        self.odd_answers = Counter()  # Those that no fault excuses.
        self.secrets = {}  # By the name of their key.
        self.web_is_up = asyncio.Event()
        self._url, self._session = url, session
        self._chance = random.Random(seed)
        self._tasks = set()

    async def ask(self, method, path, *, key=None, form=None, heard=lambda answer: None, **options):
        """Asks until the answer is not "try again"."""
        if key:
            options["headers"] = options.get("headers", {}) | {"Authorization": f"Bearer {self.secrets[key]}"}
        pause = 0.5
        while True:
            began, body = time.monotonic(), {"data": form()} if form else {}
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._session.request(method, self._url + path, **options, **body) as reply:
                    content = orjson.loads(await reply.read() or b"{}")
                answer = Answer(reply.status, reply.headers.get("Retry-After"), time.monotonic() - began, content)
                self.answers[answer.status] += 1
                heard(answer)
                if answer.status >= 400 and not (answer.status in (429, 503) and answer.retry_after):
                    self.odd_answers[f"{method} gave {answer.status} {content.get('code')}"] += 1
                if answer.status < 500 and answer.status != 429:
                    return answer
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2, pause + 0.5)

    def send(self, kind="text", model="witness", webhook=False, followed=True, key=None, url=None, **params):
        """Submits a job and follows it to its end, in the background."""
        name = f"job{len(self.tickets)}"
        shows = [len(self.tickets) % 256, 7, 7] if kind in ("file", "upload") else [0, 7, 7] if url else name
        params |= {"name": name} | ({"padding": LARGE} if kind == "large" else {})
        ticket = self.tickets[name] = Ticket(name, kind, params, webhook, shows, key, url)
        self._tasks.add(task := asyncio.create_task(self._follow(ticket, model, followed)))
        task.add_done_callback(self._tasks.discard)
        return ticket

    async def keep_sending(self, rate, followed_share=FOLLOWED_SHARE):
        """Makes up for no time that an outage has cost."""
        while True:
            await asyncio.sleep(0.1)
            room = max(0, MOST_IN_FLIGHT - len(self._tasks))
            for kind in self._chance.choices(list(SHARES), list(SHARES.values()), k=min(room, round(rate / 10))):
                webhook, followed = (self._chance.random() < share for share in (WEBHOOK_SHARE, followed_share))
                self.send(kind, webhook=webhook, followed=followed)

    async def upload(self, data):
        """Gives the file's address."""
        while True:
            upload = (await self.ask("POST", "/v1/uploads")).body
            with suppress(aiohttp.ClientError):
                async with self._session.put(upload["upload_url"], data=data) as reply:
                    if reply.ok:
                        return upload["url"]

    async def _follow(self, ticket, model, followed):
        def heard(answer):
            ticket.first_answer = ticket.first_answer or answer._replace(body={})

        def form():
            fields = {name: x if isinstance(x, str) else orjson.dumps(x).decode() for name, x in job.items()}
            (data := aiohttp.FormData(fields)).add_field("file", picture_of(ticket.shows[0]), filename="a.png")
            return data

        job = {"task": "witness", "model": model, "params": ticket.params, "metadata": {"name": ticket.name}}
        job |= {"webhook": f"{self.web_url}/hook"} if ticket.webhook else {}
        if ticket.kind == "file":
            body = {"form": form}
        elif ticket.kind == "upload":
            body = {"json": job | {"inputs": [{"url": await self.upload(picture_of(ticket.shows[0]))}]}}
        else:
            body = {"json": job | {"inputs": [{"url": ticket.url} if ticket.url else {"text": ticket.name}]}}
        ask = partial(self.ask, key=ticket.key)
        answer = await ask("POST", "/v1/jobs", headers={"Idempotency-Key": ticket.name}, heard=heard, **body)
        ticket.id = answer.body.get("id")
        while followed and answer.status < 400 and not answer.body["finished_at"]:
            answer = await ask("GET", f"/v1/jobs/{ticket.id}", headers={"Prefer": "wait=30"})
        if answer.body.get("finished_at"):
            ticket.told(answer.body)
        ticket.done = True

    async def _receive(self, request):
        if request.method == "GET":
            await self.web_is_up.wait()
            return web.Response(body=picture_of(0))
        job = orjson.loads(await request.read())["data"]
        ticket = self.tickets[job["metadata"]["name"]]
        ticket.told(job)
        ticket.deliveries.add(request.headers["webhook-id"])
        return web.Response()

    @classmethod
    @asynccontextmanager
    async def on(cls, url, seed):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=400)) as session:
            load = cls(url, seed, session)
            await (runner := web.ServerRunner(web.Server(load._receive, access_log=None))).setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            load.web_url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            try:
                yield load
            finally:
                for task in load._tasks:
                    task.cancel()
                await runner.cleanup()


async def until(check, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        await asyncio.sleep(0.05)
    return value


async def until_ready(rig, load):
    """Every worker of the rig has loaded its model."""
    async with asyncio.timeout(120):
        while True:
            models = (await load.ask("GET", "/v1/models")).body["models"]
            ready = [x["id"] for model in models for x in model["workers"] if x["state"] == "ready"]
            if all(any(f"-{worker.process.pid}-" in id for id in ready) for worker in rig.workers):
                return
            await asyncio.sleep(0.2)
