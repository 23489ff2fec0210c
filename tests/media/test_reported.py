"""Every file of the corpus that was made after public bug reports gives its expected answer."""

import json

import numpy as np
import pytest

from framequeue.media import Video, open_media
from framequeue.schema.errors import JobError
from tests.media.test_corpus import CORPUS

REPORTED = CORPUS.with_name("reported")
EXPECTED = json.loads((REPORTED / "expected.json").read_text())
BOXES = EXPECTED.pop("_key")["boxes"]


def colour_of(image, region):
    box = [round(share * side) for share, side in zip(BOXES[region], image.size * 2, strict=True)]
    return np.asarray(image.crop(box)).mean(axis=(0, 1))


def check(media, answer):
    info = media.info
    assert (info.kind, info.width, info.height) == (answer["kind"], answer["width"], answer["height"])
    if is_video := isinstance(media, Video):
        assert info.duration == pytest.approx(answer["duration"], abs=answer["duration_tolerance"])
    middle = next(media.read(media.pick(1))) if is_video else media.read()
    assert middle.size == (info.width, info.height)
    for region, rgb in answer.get("regions", {}).items():
        assert colour_of(middle, region) == pytest.approx(rgb, abs=answer["tolerance"])
    for frame in answer.get("frames", []):
        (image,) = media.read([frame["at"]])
        assert colour_of(image, frame["region"]) == pytest.approx(frame["rgb"], abs=answer["tolerance"])
    if differ := answer.get("differ"):
        one, other = (colour_of(middle, region) for region in differ["regions"])
        assert np.abs(one - other).max() >= differ["by_at_least"]


@pytest.mark.parametrize("name", EXPECTED)
def test_reported(name):
    answer = EXPECTED[name]
    try:
        with (REPORTED / name).open("rb") as file, open_media(file) as media:
            media.read() if "refusal" in answer else check(media, answer)
    except JobError as refusal:
        assert refusal.code in answer.get("refusal", answer.get("or_refusal", []))
    else:
        assert "refusal" not in answer
