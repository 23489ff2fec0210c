"""Files that the caller has opened, through both clients."""

import asyncio
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
from fastapi import FastAPI, UploadFile

from framequeue import AsyncClient, JobError
from framequeue.client import open_files
from tests.client.test_client import strongest
from tests.support.inputs import BLUE, GREEN, picture
from tests.support.usage import jobs_of


@pytest.mark.parametrize("size", [(9, 9), (900, 900)], ids=["in memory", "on disk"])
def test_fastapis_upload_is_sent_whole_after_its_handler_has_read_it(service, key, client, size, monkeypatch):
    monkeypatch.setattr(open_files, "MEMORY_BYTES", 2**20)
    app = FastAPI()

    @app.post("/blocking")
    def blocking(file: UploadFile):
        file.file.read()
        return client.run("embed", file).result["embeddings"]

    @app.post("/awaiting")
    async def awaiting(file: UploadFile):
        await file.read()
        async with AsyncClient(service.url, key) as ours:
            jobs = await asyncio.gather(ours.run("embed", file), ours.run("embed", file))
        return [job.result["embeddings"][0] for job in jobs]

    async def post(path):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as browser:
            return (await browser.post(path, files={"file": ("a.bmp", picture(BLUE, size, "BMP"))})).json()

    assert [strongest(asyncio.run(post(path))) for path in ("/blocking", "/awaiting")] == [[2], [2, 2]]


@pytest.mark.parametrize("read", [0, 4, -1])
def test_an_open_file_is_sent_whole_and_left_as_it_was(client, folder, read):
    (path := folder / "green.png").write_bytes(picture(GREEN))
    with path.open("rb") as file:
        position = len(file.read(read))
        assert strongest(client.run("embed", file, file).result["embeddings"]) == [1, 1]
        assert file.tell() == position


def test_threads_may_send_one_file(client):
    class Slow(io.BytesIO):
        def read(self, size=-1):
            time.sleep(0.002)
            return super().read(20)

    file = Slow(picture(GREEN))
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda _: client.run("embed", file), range(4)))
    assert strongest(job.result["embeddings"][0] for job in jobs) == [1] * 4


def test_a_file_that_has_nothing_to_give_makes_no_job(client):
    reading, writing = os.pipe()
    os.write(writing, picture(GREEN))
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert strongest(client.run("embed", pipe).result["embeddings"]) == [1]
        with pytest.raises(JobError, match="was read already"):
            client.run("embed", pipe)
    with pytest.raises(JobError, match="closed file"):
        client.run("embed", UploadFile(pipe))
    for wrong in (io.StringIO("words"), anyio.wrap_file(io.BytesIO(picture()))):
        with pytest.raises(TypeError, match="ordinary binary"):
            client.run("embed", wrong)
    assert len(jobs_of(client)) == 1
