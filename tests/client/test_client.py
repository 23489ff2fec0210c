"""`framequeue.Client`, against a real service."""

import asyncio
import io
import itertools
import json
import os
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import httpx
import psutil
import pytest
from PIL import Image

from framequeue import Client, Input, JobError, SetupError, verify_webhook
from framequeue.client import inputs
from framequeue.client.local import running
from framequeue.schema.text_stream import TextStream
from tests.support.inputs import BLUE, GREEN, RED, picture, video
from tests.support.receivers import Receiver
from tests.support.servers import eventually, free_port, gone
from tests.support.usage import jobs_of


def strongest(vectors):
    return [vector.index(max(vector)) for vector in vectors]


def test_every_kind_of_input_keeps_its_place(client, folder):
    (path := folder / os.fsdecode(b"caf\xe9 #1.png")).write_bytes(picture(RED))
    sources = [path, picture(GREEN), path.as_uri(), Image.new("RGB", (9, 9), "blue"), Input(text="green"), str(path)]
    sources += [io.BytesIO(video([BLUE])), Image.new("CMYK", (9, 9), (255, 0, 255, 0))]
    job = client.run("embed", *sources, text="red")
    assert strongest(job.result["embeddings"]) == [0, 1, 0, 2, 1, 0, 2, 1, 0]
    assert client.run("embed", path).metadata == {"source": "caf? #1.png"}


def test_a_pillow_image_is_as_upright_as_its_file(client):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (40, 20)).save(file := io.BytesIO(), "JPEG", exif=exif)
    media = client.run("embed", file.getvalue(), Image.open(file)).media
    assert [(x.width, x.height) for x in media] == [(20, 40)] * 2


def test_errors_name_the_cause_and_the_way_out(client, service):
    with pytest.raises(JobError, match="words go in as `text`"):
        client.run("embed", "a red bird")
    with pytest.raises(JobError, match="labels") as refused:
        client.run("classify", picture())
    with pytest.raises(JobError) as failed:
        client.run("embed", b"no picture")
    assert (refused.value.code, failed.value.code) == ("invalid_params", "unsupported_media")
    with pytest.raises(JobError, match=r"does not know that key.*FRAMEQUEUE_KEY"):
        Client(service.url, "wrong").models()
    with pytest.raises(SetupError, match="cannot reach"):
        Client(f"127.0.0.1:{free_port()}").models()


def test_a_large_file_goes_by_its_own_address_and_once(client, folder):
    (large := folder / "large.bmp").write_bytes(picture(BLUE, (3500, 3300), "BMP"))
    assert large.stat().st_size in inputs.PRESIGNED_BYTES
    job, again = (client.submit("embed", large, idempotency_key="order 7") for _ in range(2))
    assert job.id == again.id and strongest(client.wait(job).result["embeddings"]) == [2]
    assert client.request("GET", f"/v1/jobs/{job.id}/request").json()["inputs"][0]["url"].startswith("upload://")
    large.write_bytes(picture(RED, (3500, 3300), "BMP"))
    with pytest.raises(JobError, match="different request"):
        client.submit("embed", large, idempotency_key="order 7")


@pytest.mark.parametrize("reachable", [True, False])
def test_a_large_file_reaches_an_s3_store(site, servers, monkeypatch, reachable):
    """If not by a presigned address, then through the API."""
    minio = servers["minio"]
    site.values |= {"storage_url": f"s3://pictures/client-{reachable}", "s3_endpoint_url": minio.url, "key": "secret"}
    site.values |= {"s3_access_key": minio.access_key, "s3_secret_key": minio.secret_key}
    site.values["s3_public_url"] = minio.url if reachable else f"http://127.0.0.1:{free_port()}"
    monkeypatch.setattr(inputs, "PRESIGNED_BYTES", range(1, 10**6))
    Client(str(site.start_valkey().listen("api").base_url), "secret").submit("echo", picture())
    (stored,) = minio.keys(f"client-{reachable}/")
    assert stored.split("/")[1] == ("uploads" if reachable else "inputs")
    assert minio.client.get_object(Bucket="pictures", Key=stored)["Body"].read() == picture()


@contextmanager
def unreliable_proxy(service, faults):
    """Each request meets the next fault: a status to refuse with, or "lose" for an answer that never arrives."""
    times = []

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            times.append(time.monotonic())
            body, fault = self.rfile.read(int(self.headers["Content-Length"] or 0)), next(faults, None)
            reply = httpx.Response(fault if isinstance(fault, int) else 500)
            if not isinstance(fault, int):
                reply = service.request(self.command, self.path, content=body, headers=dict(self.headers))
            if fault != "lose":
                self.send_response(reply.status_code)
                self.send_header("Retry-After", "2")
                self.end_headers()
                self.wfile.write(reply.content)

        do_GET = do_POST = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", times
        server.shutdown()


def test_retries_heed_retry_after_and_make_one_job(service, key, client):
    with unreliable_proxy(service, iter([429, "lose"])) as (url, times):
        job = Client(url, key).submit("embed", picture(GREEN))
    assert len(times) == 3 and times[1] - times[0] >= 2
    assert [x["id"] for x in jobs_of(client)] == [job.id]
    assert strongest(client.wait(job).result["embeddings"]) == [1]


def test_a_client_starts_the_local_service_again_when_it_has_left(site):
    with patch.dict(os.environ, site.environment), Client() as client:
        (server := psutil.Process(running(site.settings.data).pid)).terminate()
        eventually(lambda: gone(server))
        assert "echo" in [model.name for model in client.models()]


def test_a_stream_comes_in_pieces_and_leaving_cancels(client):
    prompt = "one two\u2028three " * 5 + "end"
    assert "".join(client.stream("caption", picture(), params={"prompt": prompt})) == f"image:red {prompt}"
    with closing(client.stream("caption", picture(), params={"prompt": "word " * 25 + "hold"})) as pieces:
        assert next(pieces).startswith("image:red")
        assert jobs_of(client)[0]["status"] == "running"
    assert jobs_of(client)[0]["status"] == "canceled"
    with pytest.raises(JobError, match="told to fail"):
        list(client.stream("caption", picture(), params={"prompt": "now fail"}))


def test_it_works_inside_an_event_loop_and_a_stream_outlasts_that_loop(client):
    prompt = "word " * 15 + "end"

    async def begin():
        assert strongest(client.run("embed", picture(BLUE)).result["embeddings"]) == [2]
        pieces = client.stream("caption", picture(), params={"prompt": prompt})
        return next(pieces), pieces

    first, rest = asyncio.run(begin())
    assert first + "".join(rest) == f"image:red {prompt}"


def test_a_batch_asks_for_hardware_only_when_told(client, folder):
    with patch.object(httpx.Client, "send", side_effect=InterruptedError) as send:
        for options in ({}, {"hardware": None}, {"hardware": "cuda"}):
            with pytest.raises(InterruptedError):
                client.start_batch(folder, task="embed", out=folder, **options)
    sent = [json.loads(call.args[0].content) for call in send.call_args_list]
    assert [fields.get("hardware", "unset") for fields in sent] == ["unset", "unset", "cuda"]


def test_a_text_that_starts_again_is_not_repeated_or_spliced():
    text = TextStream()
    events = [(0, "A white"), (1, ""), (1, " white"), (7, " bird")]
    assert [text.news(*event) for event in events] == ["A white", "", "", " bird"]
    for diverge in (lambda: text.rest("A white"), lambda: text.news(2, "black")):
        with pytest.raises(JobError, match="started again"):
            diverge()


def test_a_timeout_cancels(client):
    with pytest.raises(TimeoutError, match="still"):
        client.run("caption", picture(), params={"prompt": "hold"}, timeout=0.2)
    assert [x["status"] for x in jobs_of(client)] == ["canceled"]


def test_map_keeps_the_order_and_outlasts_bad_inputs(client, folder, monkeypatch, capsys):
    for number in range(30):
        (folder / f"{number:02}.png").write_bytes(picture([RED, GREEN, BLUE][number % 3]) if number != 4 else b"bad")
    (folder / "notes.txt").write_text("not media")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    items = list(client.map("embed", folder, concurrency=4))
    assert "30/30" in capsys.readouterr().err
    assert [item.input.name for item in items] == [f"{number:02}.png" for number in range(30)]
    assert items.pop(4).error.code == "unsupported_media"
    assert strongest(item.result["embeddings"][0] for item in items) == [x % 3 for x in range(30) if x != 4]
    (missing,) = client.map("embed", [folder / "absent.png"], progress=False)
    with pytest.raises(JobError, match="No such file"):
        assert missing.result
    with pytest.raises(JobError, match="no task"):
        list(client.map("dance", folder, progress=False))


def test_map_bounds_its_jobs_and_cancels_them_when_left(client):
    def sources():
        yield from itertools.repeat(picture(), 8)
        eventually(lambda: [x["status"] for x in jobs_of(client)] == ["running"] * 3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(client.map("caption", sources(), concurrency=3, params={"prompt": "hold"}))
    assert [x["status"] for x in jobs_of(client)] == ["canceled"] * 3


def test_a_batch_its_search_and_its_webhook(client, folder):
    (source := folder / "in").mkdir()
    (source / "red.png").write_bytes(picture(RED))
    (source / "clip.mov").write_bytes(video([GREEN, BLUE]))
    with Receiver() as receiver:
        options = {"params": {"segment_seconds": 1}, "webhook": receiver.url}
        batch = client.wait_batch(client.start_batch(source, task="embed", out=folder / "out", **options))
        post = receiver.about({"id": batch.id})
    assert client.verify_webhook(post.body, post.headers).data.counts == batch.counts
    best = client.search(folder / "out", "blue")[0]
    assert (best.uri, best.start) == ((source / "clip.mov").as_uri(), 1)
    photo = Image.merge("RGB", [Image.effect_noise((1600, 1600), 60).point(lambda x, k=k: x // k) for k in (1, 4, 4)])
    assert client.search(folder / "out", image=photo, limit=1)[0].uri.endswith("red.png")


def test_a_webhook_is_verified_and_a_large_result_fetched(client):
    with Receiver() as receiver:
        job = client.submit("classify", picture(), params={"labels": [*map(str, range(2000))]}, webhook=receiver.url)
        post = receiver.about({"id": job.id})
    assert verify_webhook(post.body, post.headers, client.webhook_secret()).data.result is None
    event = client.verify_webhook(post.body, post.headers)
    assert (event.id, event.type, len(event.data.result["labels"][0])) == (post.id, "job.succeeded", 2000)
    for body, headers in ((post.body + b" ", post.headers), (post.body, {})):
        with pytest.raises(JobError, match="not genuine"):
            client.verify_webhook(body, headers)
