"""Webhooks: the delay from a commit, one dispatcher's rate, and both beside a receiver that hangs.

python -m benchmarks.webhooks
"""

import asyncio
import multiprocessing
import random
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

import httpx
import orjson
from aiohttp import web

from tests.support.receivers import end_jobs
from tests.support.servers import Site, eventually, free_port
from tests.support.state import Records

LONE, BURST, STUCK = 200, 10_000, 10_000
EMBEDDING = orjson.dumps(
    {"result": {"embeddings": [[round(random.gauss(0, 0.036), 8) for _ in range(768)]]}, "media": []}
)


def receive(port):
    arrivals = []

    async def take(request):
        arrivals.append((time.time(), (await request.read())[:100].split(b'"')[7].decode()))
        return web.Response(status=204)

    async def hang(request):
        await asyncio.Event().wait()

    async def hand_over(request):
        """Once there are as many as asked for."""
        while len(arrivals) < int(request.query["count"]):
            await asyncio.sleep(0.05)
        reply = web.json_response(arrivals)
        arrivals.clear()
        return reply

    app = web.Application()
    app.add_routes([web.post("/well", take), web.post("/hanging", hang), web.get("/", hand_over)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, shutdown_timeout=0)


def arrivals(base, count):
    return httpx.get(base, params={"count": count}, timeout=300, trust_env=False).json()


def fill(records, url, count):
    for _ in range(count // 500):
        end_jobs(records, [url] * 500, EMBEDDING)


def measure(records, base):
    for _ in range(LONE):
        end_jobs(records, [f"{base}/well"], EMBEDDING)
        time.sleep(0.02)
    # An event's timestamp is its commit's, on the same clock.
    delays = [at - datetime.fromisoformat(commit).timestamp() for at, commit in arrivals(base, LONE)]
    began = time.time()
    fill(records, f"{base}/well", BURST)
    rate = BURST / (arrivals(base, BURST)[-1][0] - began)
    percentiles = statistics.quantiles(delays, n=100)
    return f"delay {percentiles[49] * 1e3:.1f} ms (99th percentile {percentiles[98] * 1e3:.1f}), {rate:,.0f} a second"


def main():
    port = free_port()
    base = f"http://127.0.0.1:{port}"
    receiver = multiprocessing.Process(target=receive, args=[port], daemon=True)
    receiver.start()
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), allow_networks="127.0.0.1/32") as site:
        records = Records(site.start_valkey().settings)
        site.start("dispatcher")
        eventually(lambda: arrivals(base, 0) == [])
        end_jobs(records, [f"{base}/well"])
        arrivals(base, 1)
        print(f"{len(EMBEDDING):,} bytes a result; the rate includes committing the jobs")
        print("alone:", measure(records, base))
        for _ in range(STUCK // 500):
            end_jobs(records, [f"{base}/hanging"] * 500)
        print(f"beside a hanging receiver with {STUCK:,} waiting:", measure(records, base))
    receiver.kill()


if __name__ == "__main__":
    main()
