"""`framequeue.AsyncClient`, against a real service. What it shares with `Client` is tested there."""

import asyncio
import inspect
import io
import os
import time
from unittest.mock import patch

import anyio
import pytest

from framequeue import AsyncClient, Client, Input, JobError, SetupError
from framequeue.client import inputs
from framequeue.client.local import running
from tests.client.test_client import strongest, unreliable_proxy
from tests.support.inputs import BLUE, GREEN, RED, picture
from tests.support.servers import free_port
from tests.support.usage import jobs_of

pytestmark = pytest.mark.anyio

HOLD = {"params": {"prompt": "word " * 8 + "hold"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def ours(service, key):
    async with AsyncClient(service.url, key) as client:
        yield client


def statuses(client):
    return [job["status"] for job in jobs_of(client)]


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.03)


def test_it_has_every_method_of_client_with_the_same_parameters():
    ours, theirs = ({name for name in dir(kind) if not name.startswith("_")} for kind in (AsyncClient, Client))
    assert ours ^ theirs == {"aclose", "close", "location"}
    for name in ours & theirs:
        ordinary, awaited = getattr(Client, name), getattr(AsyncClient, name)
        assert list(inspect.signature(ordinary).parameters) == list(inspect.signature(awaited).parameters)
        assert inspect.iscoroutinefunction(awaited) or inspect.isasyncgenfunction(awaited)


async def test_jobs_run_together_and_fail_alone(ours, folder):
    (path := folder / "blue.png").write_bytes(picture(BLUE))
    given = [picture(RED), Input(text="green"), path, b"no picture"]
    *jobs, failed = await asyncio.gather(*(ours.run("embed", x) for x in given), return_exceptions=True)
    assert strongest(job.result["embeddings"][0] for job in jobs) == [0, 1, 2]
    assert isinstance(failed, JobError) and failed.code == "unsupported_media"
    with pytest.raises(SetupError, match="cannot reach"):
        await AsyncClient(f"127.0.0.1:{free_port()}").models()


async def test_the_loop_goes_on_while_a_file_is_read(ours):
    loop = asyncio.get_running_loop()

    class NeedsTheLoop(io.BytesIO):
        def read(self, size=-1):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(10)
            return super().read(size)

    assert strongest((await ours.run("embed", NeedsTheLoop(picture(GREEN)))).result["embeddings"]) == [1]
    with patch.object(inputs, "_open_path", lambda path: inputs.File(NeedsTheLoop(picture(BLUE)))):
        assert strongest((await ours.run("embed", "on-a-slow-disk.png")).result["embeddings"]) == [2]


async def test_a_large_file_goes_by_its_own_address(ours, monkeypatch):
    monkeypatch.setattr(inputs, "PRESIGNED_BYTES", range(1, 10**8))
    job = await ours.run("embed", picture(BLUE, (1100, 1000), "BMP"))
    request = await ours.request("GET", f"/v1/jobs/{job.id}/request")
    assert request.json()["inputs"][0]["url"].startswith("upload://") and strongest(job.result["embeddings"]) == [2]


async def test_a_lost_reply_makes_one_job_with_the_whole_file(service, key, ours, client):
    with unreliable_proxy(service, iter([None, "lose"])) as (url, times):
        async with AsyncClient(url, key) as proxied:
            await proxied.models()
            job = await proxied.submit("embed", picture(GREEN))
    assert len(times) == 3 and len(jobs_of(client)) == 1
    assert strongest((await ours.wait(job)).result["embeddings"]) == [1]


async def test_a_stream_comes_in_pieces_or_raises(ours):
    pieces = [piece async for piece in ours.stream("caption", picture(), params={"prompt": "a b c d e f g h"})]
    assert "".join(pieces) == "image:red a b c d e f g h"
    with pytest.raises(JobError, match="told to fail"):
        [piece async for piece in ours.stream("caption", picture(), params={"prompt": "now fail"})]


async def test_every_way_of_leaving_cancels_the_job(service, key, ours, client):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ours.run("caption", picture(), **HOLD), 0.3)
    with pytest.raises(TimeoutError, match="still"):
        await ours.run("caption", picture(), timeout=0.1, **HOLD)
    assert statuses(client) == ["canceled"] * 2

    with anyio.CancelScope() as hung_up:  # As in Starlette: each later await is cancelled too.
        async for _ in ours.stream("caption", picture(), **HOLD):
            hung_up.cancel()
    await until(lambda: statuses(client) == ["canceled"] * 3)

    async with AsyncClient(service.url, key) as closing:
        waiting = asyncio.create_task(closing.run("caption", picture(), **HOLD))
        async for _ in closing.stream("caption", picture(), **HOLD):
            break
    assert statuses(client) == ["canceled"] * 5
    with pytest.raises(SetupError, match="closed"):
        await waiting


async def test_a_job_is_canceled_even_if_its_id_had_not_come_back(service, key, client):
    def faults():
        loop.call_soon_threadsafe(waiting.cancel)
        time.sleep(0.1)
        yield None

    loop = asyncio.get_running_loop()
    with unreliable_proxy(service, faults()) as (url, _):
        async with AsyncClient(url, key) as proxied:
            await asyncio.wait([waiting := asyncio.create_task(proxied.run("caption", picture(), **HOLD))])
    assert waiting.cancelled() and statuses(client) == ["canceled"]


async def test_map_keeps_the_order_and_outlasts_bad_inputs(ours, folder):
    for number in range(12):
        (folder / f"{number:02}.png").write_bytes(picture([RED, GREEN, BLUE][number % 3]) if number != 4 else b"bad")
    items = [item async for item in ours.map("embed", folder, concurrency=2)]
    assert [item.input for item in items] == sorted(folder.iterdir())
    assert items.pop(4).error.code == "unsupported_media"
    assert strongest(item.result["embeddings"][0] for item in items) == [x % 3 for x in range(12) if x != 4]
    with pytest.raises(JobError, match="no task"):
        await anext(ours.map("dance", folder))


async def test_map_bounds_its_jobs_and_cancels_them_when_left(ours, client):
    async def sources():
        for _ in range(8):
            yield picture()
        await until(lambda: statuses(client) == ["running"] * 3)
        raise LookupError

    with pytest.raises(LookupError):
        await anext(ours.map("caption", sources(), concurrency=3, **HOLD))
    await until(lambda: statuses(client) == ["canceled"] * 3)


async def test_a_batch_with_a_watcher_that_is_a_coroutine(ours, folder):
    async def watch(batch):
        seen.append(batch.id)

    (source := folder / "in").mkdir()
    (source / "red.png").write_bytes(picture(RED))
    seen, batch = [], await ours.start_batch(source, task="embed", out=folder / "out")
    assert (await ours.wait_batch(batch, watch=watch)).counts.succeeded == 1 and set(seen) == {batch.id}
    assert (await ours.search(folder / "out", image=picture(RED)))[0].uri.endswith("red.png")


@pytest.mark.slow
async def test_the_first_request_starts_the_local_service(site):
    with patch.dict(os.environ, site.environment):
        async with AsyncClient() as client:
            assert not running(site.settings.data)
            first, second = await asyncio.gather(client.models(), client.models())
    assert first == second and "echo" in [model.name for model in first]
