"""No secret of an address is written down, and no link leads a key to another's output."""

import json

import pytest

from tests.api.test_keys import new_key, with_key
from tests.dispatcher.batches.conftest import SMALL
from tests.support.batches import Batches, colours, counts, fill, json_lines, lines, rows, written_text
from tests.support.inputs import GREEN, RED, picture, web_server
from tests.support.receivers import Receiver
from tests.support.servers import Site, eventually


def test_a_list_that_is_signed_again_is_reused_and_no_secret_is_kept(batches, out, log):
    signature = ["hunter2first"]

    def signed(path):
        return f"http://me:hunter2@127.0.0.1:{port}/{path}X-Amz-Date={len(signature[0])}&X-Amz-Signature={signature[0]}"

    def answer(request):
        if not (request.path.endswith(signature[0]) and request.headers["Authorization"]):
            return 403, {}, b""
        if request.path.startswith("/list.txt"):
            entries = [signed("a.png?"), signed("a.png?w=2&"), signed("lost.png?"), "ftp://me:hunter2@host/a.png"]
            return 200, {}, "\n".join(entries).encode()
        paint = GREEN if "w=2" in request.path else RED
        return (200, {"ETag": str(paint)}, picture(paint)) if request.path.startswith("/a.png") else (404, {}, b"")

    with web_server(answer) as port, Receiver() as receiver:
        request = {"params": {"log": str(log)}, "webhook": f"{receiver.url}?api_key=hunter2"}
        first = batches.run(signed("list.txt?"), out, **request)
        signature[0] = "hunter2again"
        second = batches.run(signed("list.txt?"), out, **request)
        eventually(lambda: len(receiver.posts) == 2)
    assert (first["counts"], second["counts"], len(lines(log))) == (counts(2, 2), counts(0, 2, 2), 2)
    assert colours(out) == {f"http://127.0.0.1:{port}/a.png": RED, f"http://127.0.0.1:{port}/a.png?w=2": GREEN}
    assert (out / "report.html").read_text().count("data:image/jpeg") == 2
    assert "hunter2" not in written_text(out) + json.dumps(second) + str([x.body for x in receiver.posts])


def test_two_files_that_only_their_passwords_tell_apart_are_not_taken_for_one(batches, source, out):
    with web_server(lambda request: (200, {"ETag": request.headers["Authorization"]}, picture())) as port:
        (listed := source / "list.txt").write_text("".join(f"http://{x}:pw@127.0.0.1:{port}/me.png\n" for x in "ab"))
        assert batches.run(listed, out)["counts"] == counts(1, 1)
    assert "differ only in their passwords" in json_lines(out / "errors.jsonl")[0]["message"]


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("keys"), **SMALL, key="sesame", allow=tmp_path_factory.getbasetemp()) as site:
        yield with_key(site.listen("serve", "--model", "colours"), "sesame")


@pytest.fixture
def intruder(operator, source, out, tmp_path):
    """A key that may write only to `mine`, beside the operator's index in `out`."""
    fill(source, 3)
    Batches(operator).run(source, out, task="embed")
    (tmp_path / "mine").mkdir()
    name = tmp_path.name[-12:].replace("_", "-").strip("-").lower()
    return Batches(new_key(operator, name, read=[source.as_uri()], write=[(tmp_path / "mine").as_uri()]))


@pytest.mark.parametrize("linked", ["results", "results/*", "manifest.json"])
def test_a_link_in_a_granted_output_reaches_no_other(intruder, source, out, tmp_path, linked):
    mine, before = tmp_path / "mine", rows(out)
    for target in out.glob(linked):
        (link := mine / target.relative_to(out)).parent.mkdir(exist_ok=True)
        link.symlink_to(target)
    if linked != "manifest.json":
        (mine / "manifest.json").write_bytes((out / "manifest.json").read_bytes())
    found = intruder.api.post("/v1/search", json={"out": mine.as_uri(), "query": {"text": "1 0 0"}})
    assert (found.is_client_error, "a link leads" in found.text) == (True, True)
    if (reply := intruder.post(source, mine, task="embed", overwrite=True)).is_success:
        intruder.until(reply.json(), lambda now: now["status"] != "running")
    assert rows(out) == before


def test_an_output_that_becomes_a_link_after_it_was_checked_reaches_no_other(intruder, source, out, tmp_path):
    mine, before = tmp_path / "mine" / "out", rows(out)
    batch = intruder.run(source / "0000.png", mine, task="embed", prune=True)
    mine.rename(mine.with_name("old"))
    mine.symlink_to(out)
    intruder.steer(batch, "retry")
    assert intruder.until(batch, lambda now: now["status"] != "running")["error"]["code"] == "input_refused"
    assert rows(out) == before


def test_a_link_within_what_is_granted_is_followed(intruder, source, tmp_path):
    (elsewhere := tmp_path / "mine" / "elsewhere").mkdir()
    (mine := tmp_path / "mine" / "out").mkdir()
    (mine / "results").symlink_to(elsewhere)
    assert [intruder.run(source, mine)["counts"] for _ in range(2)] == [counts(3), counts(reused=3)]
