"""Nothing is deleted before what replaces it exists, and the same bytes are not computed twice."""

import os
import shutil

import pytest

from framequeue.cli.render.batches import print_batch
from framequeue.dispatcher.batches.digests import LARGEST_SAMPLED_VIDEO
from framequeue.schema.batch import Batch
from tests.support.batches import colour, colours, counts, fill, json_lines, lines, manifest, rows
from tests.support.inputs import BLUE, GREEN, RED, picture, video
from tests.support.servers import eventually


def repaint(source, by):
    """Gives each address's new colour."""
    paints = {path: colour(by + int(path.stem)) for path in source.iterdir()}
    for path, paint in paints.items():
        path.write_bytes(picture(paint))
    return {path.as_uri(): paint for path, paint in paints.items()}


@pytest.mark.parametrize(("files", "code"), [([], "no_inputs"), (["bad.png"], "overwrite_refused")])
def test_overwrite_deletes_nothing_until_there_are_new_rows(batches, source, out, files, code):
    expected = fill(source, 3)
    batches.run(source, out)
    before = manifest(out)
    (mount := source / "mount").mkdir()
    for name in files:
        (mount / name).touch()
    batch = batches.run(mount, out, overwrite=True, params={"frames": 3})
    assert (batch["status"], batch["error"]["code"]) == ("failed", code)
    assert (colours(out), manifest(out), len(json_lines(out / "errors.jsonl"))) == (expected, before, len(files))


def test_a_canceled_rerun_keeps_every_row_and_a_retry_replaces_them(batches, source, out, log, gate):
    old, params = fill(source, 40), {"gate": str(gate.path), "log": str(log)}
    gate.open()
    batches.run(source, out, params=params)
    gate.path.unlink()
    new = repaint(source, 100)
    batch = batches.start(source, out, params=params)
    try:
        eventually(lambda: len(lines(log)) > 40)
        batches.steer(batch, "cancel")
        assert colours(out) == old
    finally:
        gate.open()
    for _ in range(2):  # The second time, it knows the rows in the first batch's parts for its own.
        batches.steer(batch, "retry")
        assert (batches.finished(batch)["counts"], colours(out)) == (counts(40), new)


def test_new_times_compute_nothing(batches, source, out, log):
    expected, params = fill(source, 40), {"log": str(log)}
    batches.run(source, out, params=params)
    for path in source.iterdir():
        os.utime(path, (5, 5))
    dry = batches.run(source, out, params=params, dry_run=True)
    assert (dry["counts"], dry["pending"]) == (counts(reused=40), 0)
    assert batches.run(source, out, params=params)["counts"] == counts(reused=40)
    assert (colours(out), len(lines(log))) == (expected, 40)
    assert all(row["version"].endswith("-5000000000") for row in rows(out))


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_rows_move_with_a_renamed_folder(batches, source, out, log, format):
    fill(source / "old", 12)
    (source / "old" / "film.mov").write_bytes(video([RED, GREEN, BLUE]))
    for name in "abc":
        shutil.copy(source / "old" / "0000.png", source / "old" / f"{name}.png")
    request = {"format": format, "params": {"log": str(log), "segment_seconds": 1, "frames": 1}}

    def written():
        found = rows(out) if format == "parquet" else [x for part in out.glob("results/*") for x in json_lines(part)]
        return sorted((row["uri"], row["start"], row["colour"]) for row in found)

    batches.run(source, out, **request)
    expected = [(uri.replace("/old/", "/new/"), *rest) for uri, *rest in written()]
    log.unlink()
    (source / "old").rename(source / "new")
    for dry_run in (True, False):
        batch = batches.run(source, out, **request, prune=True, dry_run=dry_run)
        assert (batch["counts"], batch["moved"], batch["gone"], batch["pruned"]) == (counts(reused=16), 16, 0, 0)
    assert (written(), lines(log)) == (expected, [])


def test_a_copy_leaves_the_original_its_rows_and_swapped_files_swap_theirs(batches, source, out, log):
    expected, params = fill(source / "a", 2), {"log": str(log)}
    batches.run(source / "a", out, params=params)
    shutil.copytree(source / "a", source / "b")
    assert batches.run(source / "b", out, params=params)["counts"] == counts(reused=2)
    assert colours(out) == expected | {uri.replace("/a/", "/b/"): paint for uri, paint in expected.items()}

    first, second = sorted((source / "b").iterdir())
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    batches.run(source / "b", out, params=params)
    assert colours(out) == expected | {first.as_uri(): colour(1), second.as_uri(): colour(0)}
    assert len(lines(log)) == 2


def test_one_changed_byte_is_seen_and_a_large_sampled_video_is_not_read_through(batches, source, out):
    (padded := source / "a.png").write_bytes(picture() + bytes(5 * 2**20))
    (film := source / "film.mov").write_bytes(video([RED]))
    os.truncate(film, LARGEST_SAMPLED_VIDEO + 1)
    batches.run(source, out)
    assert {row["uri"] for row in rows(out) if row["input_digest"] is None} == {film.as_uri()}
    with padded.open("r+b") as file:
        file.seek(3 * 2**20 + 12345)
        file.write(b"x")
    assert batches.run(source, out)["counts"] == counts(1, 0, 1)


def test_pruning_most_of_an_output_needs_force_and_the_dry_run_says_so(batches, source, out, capsys):
    kept, mounted = fill(source, 1), fill(source / "mount", 20)
    batches.run(source, out)
    shutil.rmtree(source / "mount")
    for dry_run in (True, False):
        batch = batches.run(source, out, prune=True, dry_run=dry_run)
        assert (batch["status"], colours(out)) == ("failed", kept | mounted)
        assert "20 of the output's 21 inputs" in batch["error"]["message"]
    assert (manifest(out)["status"], "--force" in (out / "report.html").read_text()) == ("failed", True)

    print_batch(Batch(**batches.run(source, out, prune=True, force=True, dry_run=True)), as_json=False)
    assert "20 had gone from the source, and their rows would be dropped" in capsys.readouterr().out
    assert colours(out) == kept | mounted
    assert (batches.run(source, out, prune=True, force=True)["pruned"], colours(out)) == (20, kept)


def test_a_retry_prunes_nothing_that_a_later_batch_wrote(batches, source, out):
    expected = fill(source / "a", 4)
    old = batches.run(source / "a", out, prune=True)
    (later := source / "later.png").write_bytes(picture(BLUE))
    batches.run(later, out)
    for _ in range(2):
        batches.steer(old, "retry")
        assert (batches.finished(old)["pruned"], colours(out)) == (0, expected | {later.as_uri(): BLUE})


def test_a_retry_overwrites_nothing_that_a_later_batch_wrote(batches, source, out):
    expected = fill(source / "a", 2)
    batches.run(source / "a", out)
    (source / "b").mkdir()
    old = batches.run(source / "b", out, overwrite=True)
    (source / "a" / "later.png").write_bytes(picture(BLUE))
    batches.run(source / "a", out)
    (source / "b" / "mounted.png").write_bytes(picture(RED))
    batches.steer(old, "retry")
    batches.finished(old)
    assert len(colours(out)) == len(expected) + 2


@pytest.mark.parametrize("below", ["out", "."])
def test_the_users_own_pictures_in_the_output_are_inputs(batches, source, below):
    out = source / below
    expected = fill(out, 2) | fill(out / "results" / "_mine", 1)
    batches.run(source, out)
    batch = batches.run(source, out)
    assert (batch["counts"], list(batch["passed_over"]), colours(out)) == (counts(reused=3), ["output"], expected)
