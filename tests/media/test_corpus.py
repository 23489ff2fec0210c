"""Every file of the awkward corpus gives its expected answer or refusal."""

import json
from bisect import bisect_right
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from framequeue.media import open_media
from framequeue.schema.errors import JobError
from tests.media.making import code_of, difference, patches_of

CORPUS = Path(__file__).resolve().parents[3] / "shared" / "media" / "awkward"
if not CORPUS.is_dir():
    pytest.skip("the awkward corpus is absent", allow_module_level=True)
EXPECTED = json.loads((CORPUS / "expected.json").read_text())


def cases(*folders, refused):
    return [
        pytest.param(CORPUS / folder / name, answer, id=name)
        for folder in folders
        for name, answer in EXPECTED[folder].items()
        if ("refuse" in answer) == refused
    ]


@pytest.mark.parametrize(("path", "answer"), cases("images", refused=False))
def test_picture(path, answer):
    with path.open("rb") as file, open_media(file) as picture:
        image = picture.read()
    assert (picture.info.kind, image.mode) == ("image", "RGB")
    assert image.size == (picture.info.width, picture.info.height) == (answer["width"], answer["height"])
    with Image.open(CORPUS / answer["looks_like"]) as reference:
        assert difference(image, reference.convert("RGB")) <= EXPECTED["image_tolerance"]


@pytest.mark.parametrize(("path", "answer"), cases("videos", refused=False))
def test_video(path, answer):
    codes = [code for run in answer["codes"] for code in range(*run)]
    appears = [(code - codes[0]) / answer["rate"] for code in codes]
    with path.open("rb") as file, open_media(file) as video:
        assert video.info.duration == pytest.approx(answer["duration"])
        for count in (1, 10, 7, 2 * len(codes)):
            middles = [answer["duration"] * (part + 0.5) / count for part in range(count)]
            numbers = [bisect_right(appears, middle + 1e-9) - 1 for middle in middles]
            times = video.pick(count)
            assert times == pytest.approx([appears[number] for number in numbers])
            assert [code_of(frame) for frame in video.read(times)] == [codes[number] for number in numbers]
        for cut in video.cuts():  # Where many bits of the code change at once.
            assert min(abs(cut - time) for time in appears) < 1e-6
        times = video.pick(5, sampling="keyframes")
        for time, frame in zip(times, video.read(times), strict=True):
            assert code_of(frame) == codes[0] + round(time * answer["rate"])
            assert frame.size == (video.info.width, video.info.height) == (answer["width"], answer["height"])
            assert np.abs(patches_of(frame) - EXPECTED["patch_colours"]).max() <= EXPECTED["colour_tolerance"]


@pytest.mark.parametrize(("path", "answer"), cases("images", "videos", refused=True))
def test_refusal(path, answer):
    with pytest.raises(JobError, match=answer["refuse"]), path.open("rb") as file, open_media(file) as media:
        media.read()


@pytest.mark.parametrize("path", sorted(CORPUS.parent.glob("real/videos/*")), ids=lambda path: path.name)
def test_real_frames_equal_those_of_a_plain_decode(path):
    with path.open("rb") as file, open_media(file) as video:
        times = video.pick(6)
        sampled = [frame.tobytes() for frame in video.read(times)]
    plain, origin = [], None
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            origin = frame.time if origin is None else origin
            if any(abs(frame.time - origin - time) < 1e-6 for time in times):
                plain.append(frame.to_ndarray(format="rgb24").tobytes())
    assert [ours == theirs for ours, theirs in zip(sampled, plain, strict=True)] == [True] * 6
