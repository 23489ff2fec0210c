"""What a batch writes, and what the same request does the next time."""

import json
import os
from html.parser import HTMLParser

import duckdb
import pandas
import pytest

from tests.support.batches import colour, colours, counts, fill, json_lines, lines, manifest, rows
from tests.support.inputs import BLUE, GREEN, RED, picture, video, web_server
from tests.support.servers import eventually


def test_everything_in_a_folder_is_accounted_for(batches, source):
    good = ["a b+c #1 100%.png", "深/фото.PNG", "no_ending", os.fsdecode(b"latin\xe9.png"), "out/old.png"]
    for name in [*good, "._a.png", ".cache/b.png", "a.xmp", "notes.txt", "drafts/c.png"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(picture())
    (source / "empty.jpg").touch()
    (source / "dangling.jpg").symlink_to("nowhere")
    (source / "loop").symlink_to(".")
    os.mkfifo(source / "pipe.mp4")
    batch = batches.run(source, out := source / "out", exclude=["drafts"])

    assert colours(out) == {(source / name).as_uri(): RED for name in good}
    errors = {row["uri"]: row["code"] for row in json_lines(out / "errors.jsonl")}
    assert errors == {
        f"{source.as_uri()}/empty.jpg": "empty_file",
        f"{source.as_uri()}/dangling.jpg": "input_not_found",
    }
    assert batch["counts"] == manifest(out)["counts"] == counts(5, 2)
    skipped = {"hidden": 2, "sidecar": 2, "excluded": 1, "linked_folder": 1, "not_a_file": 1}
    assert manifest(out)["passed_over"] | {"output": 0} == skipped | {"output": 0}
    assert sorted(path.name for path in out.iterdir()) == [
        "errors.jsonl",
        "manifest.json",
        "old.png",
        "report.html",
        "results",
    ]
    with batches.site.redis() as redis:
        assert redis.keys("fq:job:*") == redis.keys("fq:batch:*:items") == []


@pytest.mark.parametrize(
    ("include", "exclude", "taken"),
    [(["*.JPG"], [], "a.jpg raw/c.jpg"), (["**/*.jpg"], ["raw/*"], "a.jpg"), (["raw/", "b.*"], [], "b.png raw/c.jpg")],
)
def test_patterns(batches, source, out, include, exclude, taken):
    (source / "raw").mkdir()
    for name in ("a.jpg", "b.png", "raw/c.jpg"):
        (source / name).write_bytes(picture())
    batches.run(source, out, include=include, exclude=exclude)
    assert set(colours(out)) == {(source / name).as_uri() for name in taken.split()}


def test_a_second_run_does_only_what_is_new_changed_or_failed(batches, source, out, log):
    expected = fill(source, 35)
    (source / "mended.png").touch()
    request = {"params": {"log": str(log)}}
    assert batches.run(source, out, **request)["counts"] == counts(35, 1)
    assert len(manifest(out)["parts"]) == 4
    log.unlink()
    assert (batches.run(source, out, **request)["counts"], lines(log)) == (counts(0, 1, 35), [])

    for name, paint in {"0003.png": RED, "mended.png": GREEN, "new.png": BLUE}.items():
        (source / name).write_bytes(picture(paint))
        expected[(source / name).as_uri()] = paint
    (source / "0020.png").write_bytes(b"")
    batch = batches.run(source, out, **request)
    assert (batch["counts"], batch["outdated"]) == (counts(3, 1, 33), 1)
    assert sorted(lines(log)) == ["0 0 255", "0 255 0", "255 0 0"]
    assert colours(out) == expected
    assert [row["uri"] for row in json_lines(out / "errors.jsonl")] == [(source / "0020.png").as_uri()]
    assert sorted(pandas.read_parquet(out / "results")["uri"]) == sorted(expected)
    assert dict(duckdb.sql(f"SELECT uri, colour FROM '{out}/results/*.parquet'").fetchall()) == expected
    assert sum(part["rows"] for part in manifest(out)["parts"]) == len(expected)


def test_segments_as_json_lines(batches, source, out):
    (source / "a.mov").write_bytes(video([RED, GREEN, BLUE]))
    (source / "b.png").write_bytes(picture())
    request = {"format": "jsonl", "params": {"segment_seconds": 1, "frames": 1}}

    def written():
        found = [row for part in (out / "results").iterdir() for row in json_lines(part)]
        return sorted((row["uri"][-5:], row["start"], row["end"], row["colour"]) for row in found)

    assert batches.run(source, out, **request)["counts"] == counts(2)
    assert written() == [
        ("a.mov", 0, 1, RED),
        ("a.mov", 1, 2, GREEN),
        ("a.mov", 2, 3, BLUE),
        ("b.png", None, None, RED),
    ]
    (source / "a.mov").write_bytes(video([BLUE]))
    assert batches.run(source, out, **request)["counts"] == counts(1, 0, 1)
    assert written() == [("a.mov", 0, 1, BLUE), ("b.png", None, None, RED)]


def test_other_settings_are_refused_by_name_unless_overwriting(batches, source, out):
    expected = fill(source, 2)
    batches.run(source, out)
    assert batches.run(source, out, params={"frames": 10})["counts"] == counts(reused=2)
    differences = {
        "params.frames 10, not 3": {"params": {"frames": 3}},
        "model 'colours', not 'unstaffed'; revision 'one', not None": {"model": "unstaffed"},
        "format 'parquet', not 'jsonl'": {"format": "jsonl"},
        "task 'describe', not 'embed'": {"task": "embed"},
    }
    for named, fields in differences.items():
        reply = batches.post(source, out, **fields)
        assert (reply.status_code, named in reply.json()["detail"]) == (409, True)

    (old,) = (out / "results").iterdir()
    for mine in (kept := [out / "notes.txt", out / "results" / "_mine.parquet"]):
        mine.touch()
    batch = batches.run(source, out, params={"frames": 3}, overwrite=True)
    assert (batch["counts"], colours(out), old.exists()) == (counts(2), expected, False)
    assert all(mine.exists() for mine in kept)


def test_a_former_default_that_was_asked_for_must_be_asked_for_again(batches, source, out):
    fill(source, 1)
    batches.run(source, out, params={"sampling": "exact"})
    assert "params.sampling 'exact', not 'auto'" in batches.post(source, out).json()["detail"]


@pytest.mark.parametrize("name", ["manifest.json", "report.html", "errors.jsonl", "results/a.parquet"])
def test_files_that_are_not_a_batchs_are_never_replaced(batches, source, out, name):
    fill(source, 1)
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    reply = batches.post(source, out, overwrite=True)
    assert (reply.status_code, name in reply.json()["detail"], (out / name).read_text()) == (409, True, "{}")


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        ({"format_version": 2}, "newer_format"),
        ({"parts": [{"name": "../in/0000.png", "rows": 1, "batch": "b"}]}, "output_differs"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(batches, source, out, edit, code):
    fill(source, 1)
    batches.run(source, out)
    (out / "manifest.json").write_text(json.dumps(manifest(out) | edit))
    assert batches.post(source, out, overwrite=True).json()["code"] == code


def test_the_parts_are_believed_over_the_manifest(batches, source, out):
    """As after a crash between a part and its manifest; and a part that a user has deleted is made again."""
    expected = fill(source, 25)
    batches.run(source, out)
    first, *_, last = (document := manifest(out))["parts"]
    (out / "manifest.json").write_text(
        json.dumps(document | {"parts": document["parts"][:-1], "next_part": last["name"]})
    )
    (out / first["name"]).unlink()
    assert (batches.run(source, out)["counts"], colours(out)) == (counts(10, 0, 15), expected)


def test_rows_of_gone_inputs_stay_until_pruned(batches, source, out):
    expected = fill(source, 12)
    batches.run(source, out)
    (source / "0001.png").unlink()
    batch = batches.run(source, out)
    assert (batch["counts"], batch["gone"], colours(out)) == (counts(reused=11), 1, expected)
    batch = batches.run(source, out, prune=True, exclude=["0002.png"])
    del expected[(source / "0001.png").as_uri()]
    assert (batch["gone"], batch["pruned"], colours(out)) == (0, 1, expected)

    for path in source.iterdir():  # As a drive that is not mounted looks.
        path.unlink()
    batch = batches.run(source, out, prune=True)
    assert (batch["status"], batch["error"]["code"], colours(out)) == ("failed", "no_inputs", expected)


def test_nothing_is_pruned_after_a_listing_with_a_gap(batches, source, out):
    expected = fill(source, 2)
    batches.run(source, out)
    (listed := source / "list.jsonl").write_text('{"path": "0000.png"}\n{"path": "0001.png\n')
    batch = batches.run(listed, out, prune=True)
    assert (batch["counts"], batch["pruned"], colours(out)) == (counts(0, 1, 1), 0, expected)


def test_a_file_that_changes_while_it_is_read_is_read_again(batches, source, out, log, gate):
    (path := source / "a.png").write_bytes(picture(RED))
    batch = batches.start(source, out, params={"gate": str(gate.path), "log": str(log)})
    eventually(lambda: lines(log))
    path.write_bytes(picture(BLUE))
    gate.open()
    assert batches.finished(batch)["counts"] == counts(1)
    assert [(x["colour"], x["version"]) for x in rows(out)] == [
        (BLUE, f"{path.stat().st_size}-{path.stat().st_mtime_ns}")
    ]


def test_a_list_of_addresses(batches, source, out):
    expected, tag = fill(source, 2), ["one"]

    def answer(request):
        return (200, {"ETag": tag[0]}, picture(GREEN)) if request.path == "/a.png?s=1" else (404, {}, b"")

    with web_server(answer) as port:
        there, missing = f"http://127.0.0.1:{port}/a.png?s=1", f"http://127.0.0.1:{port}/b.png"
        entries = ["0000.png", source / "0001.png", "./0000.png", there, missing, "stored://inputs/x", "/etc/hostname"]
        (listed := source / "list.csv").write_text("label;URL\n" + "".join(f"x;{entry}\n" for entry in entries))
        batch = batches.run(listed, out)
        assert (batch["counts"], batch["passed_over"]) == (counts(3, 3), {"heading": 1, "duplicate": 1})
        assert colours(out) == expected | {there: GREEN}
        codes = sorted(row["code"] for row in json_lines(out / "errors.jsonl"))
        assert codes == ["input_not_found", "input_refused", "invalid_input"]
        tag[0] = "two"
        assert batches.run(listed, out)["counts"] == counts(1, 3, 2)
    batch = batches.run(listed, out, prune=True)  # A server that is away has not lost its files.
    assert (batch["counts"], batch["unchecked"], colours(out)[there]) == (counts(0, 3, 3), 1, GREEN)


def test_a_list_that_cannot_be_read_costs_the_output_nothing(batches, source, out):
    expected = fill(source, 1)
    batches.run(source, out)
    (listed := source / "list.csv").write_text("small,large\ns3://b/1.jpg,s3://b/2.jpg\n")
    batch = batches.run(listed, out, overwrite=True)
    assert (batch["status"], "--column" in batch["error"]["message"], colours(out)) == ("failed", True, expected)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_text_as_text(batches, source, out):
    (source / "<script>good.mov").write_bytes(video([colour(1)]))
    (source / '"><iframe src=x>.png').touch()
    batches.run(source, out, params={"seconds": 1})
    page = Page(out / "report.html")
    names = [tag for tag, _ in page.tags]
    assert not {"script", "iframe", "link", "a"} & set(names)
    assert [attributes["src"][:27] for tag, attributes in page.tags if tag == "img"] == ["data:image/jpeg;base64,/9j/"]
    assert "rect" in names
    for shown in (
        "<script>good.mov",
        '"><iframe src=x>.png',
        f"<b>{colour(1)}</b>",
        "empty_file",
        "bottleneck is model",
    ):
        assert shown in page.text


def test_search_gives_each_input_once_with_its_best_moment(batches, source, out):
    fill(source, 25)
    (source / "film.mov").write_bytes(video([RED, GREEN, [0, 250, 30], BLUE]))
    (source / "near.png").write_bytes(picture([90, 255, 0]))
    batches.run(source, out, task="embed", params={"segment_seconds": 1, "frames": 1})
    request = {"out": out.as_uri(), "query": {"text": "0 1 0"}, "limit": 2}
    film, near = batches.api.post("/v1/search", json=request).json()["matches"]
    assert film == {"uri": (source / "film.mov").as_uri(), "score": pytest.approx(1), "start": 1, "end": 2}
    assert (near["uri"], near["start"]) == ((source / "near.png").as_uri(), None)
    assert batches.api.get("/v1/jobs", params={"task": "embed"}).json()["jobs"] == []

    document = manifest(out)
    document["settings"]["revision"] = "zero"
    (out / "manifest.json").write_text(json.dumps(document))
    assert "revision 'zero', not 'one'" in batches.api.post("/v1/search", json=request).json()["detail"]


def test_a_field_that_appears_late_is_added_to_every_part(batches, source, out):
    """Readers take their columns from the first file."""
    fill(source, 12)
    batches.run(source, out, task="embed")
    (source / "black.png").write_bytes(picture([0, 0, 0]))
    batches.run(source, out, task="embed")
    assert len(manifest(out)["parts"]) == 3
    assert [row["uri"] for row in rows(out) if row["warnings"]] == [(source / "black.png").as_uri()]
    assert str(duckdb.sql(f"SELECT embedding, warnings FROM '{out}/results/*.parquet'").types[0]) == "FLOAT[]"
