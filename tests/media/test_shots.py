"""Finding shots, in edits whose cuts are known."""

import tracemalloc
from io import BytesIO
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from framequeue.media import open_media
from framequeue.media.shots.detector import find_cuts
from framequeue.media.shots.sketch import SKETCH_SIZE, Sketch
from tests.media.editing import RATE, Edit, footage, made_up_footage, mixed, random_edit, with_flash, with_pan
from tests.media.making import B_FRAMES, encoded, saved
from tests.media.test_sampling import KINDS
from tests.support.inputs import REAL_MEDIA

REAL_CLIPS = sorted(REAL_MEDIA.glob("videos/*"))
needs_real_clips = pytest.mark.skipif(not REAL_CLIPS, reason="the real clips are absent")
# One encoder puts a keyframe at each cut. The other, like a camera or a broadcast, keeps its pattern.
ENCODERS = {"adaptive": {"preset": "veryfast"}, "rigid": {"preset": "veryfast", "x264-params": B_FRAMES}}
A, B, C = (made_up_footage(seed) for seed in range(3))
BLACK = [np.zeros_like(A[0])]


def filmed(frames, format="mp4", **settings):
    settings = {"rate": RATE, "gop_size": 50, "options": ENCODERS["rigid"]} | settings
    return encoded(format, frames=[Image.fromarray(frame) for frame in frames], **settings)


def cuts_of(data, *window, rate=RATE):
    """As frame numbers."""
    with open_media(BytesIO(data)) as video:
        return [round(time * rate) for time in video.cuts(*window)]


@pytest.mark.parametrize("kind", KINDS)
def test_hard_cuts_are_found_to_the_frame(kind):
    frames = A[:13] + B[:13] + C[:13] + A[50:63] + B[50:63]
    assert cuts_of(filmed(frames, kind.split()[0], **{"options": None} | KINDS[kind])) == [13, 26, 39, 52]


@pytest.mark.parametrize("at", range(20, 24))
def test_a_cut_among_skipped_frames_is_found_to_the_frame(at):
    """Every packet is padded to one size, so none gives the cut away."""
    padded = {"x264-params": f"{B_FRAMES}:bitrate=2000:vbv-maxrate=2000:vbv-bufsize=80:filler=1"}
    assert cuts_of(filmed(A[:at] + B[:20], options=padded)) == [at]


@pytest.mark.parametrize("length", [4, 12, 25, 50])
@pytest.mark.parametrize("through", [None, 0, 255])
def test_a_dissolve_or_a_fade_is_one_cut(length, through):
    edit = Edit(list(A))
    edit.dissolve_to(B, length) if through is None else edit.fade_to(B, length, through)
    assert edit.judge(cuts_of(filmed(edit.frames))) == ([], [])


def fading(frames, count):
    return [mixed(0, frame, min(1, n / count, (len(frames) - 1 - n) / count)) for n, frame in enumerate(frames)]


ONE_SHOT = {
    "white flash": with_flash(A, 41, [1]),
    "long flash": with_flash(A, 41, [1] * 4),
    "dying flash": with_flash(A, 41, [1, 0.8, 0.5, 0.2]),
    "half a flash": [*A[:40], np.vstack([A[40][:54], np.full_like(A[40][54:], 255)]), *A[41:]],
    "dropout": A[:40] + BLACK * 2 + A[42:],
    "light switched on": [mixed(0, frame, 0.4) for frame in A[:40]] + A[40:],
    "quick pan": with_pan(A, 40, 5, blur=0),
    "blurred pan": with_pan(A, 40, 8, blur=1),
    "fading in and out": fading(A, 15),
    "two pictures a second": [frame for frame in A[::12] for _ in range(12)],
    "black": BLACK * 50,
    "one frame": A[:1],
}


@pytest.mark.parametrize("name", ONE_SHOT)
def test_what_is_no_cut(name):
    assert cuts_of(filmed(ONE_SHOT[name])) == []


@pytest.mark.parametrize(
    ("frames", "cuts"),
    [
        (A[:30] + BLACK * 30 + B[:30], [30, 60]),
        (A[:30] + BLACK * 5 + B[:30], [35]),
        (BLACK * 30 + A[:30] + BLACK * 30, [30, 60]),
        (A[:30] + B[:10] + A[40:70], [30, 40]),
        (A[:1] * 20 + B[:1] * 20 + C[:1] * 20, [20, 40]),
    ],
    ids=["long black", "short black", "black at both ends", "short insert", "slides"],
)
def test_blanks_inserts_and_slides(frames, cuts):
    assert cuts_of(filmed(frames)) == cuts


def test_an_animation_of_slides():
    first, *rest = (Image.fromarray(clip[0]) for clip in (A, B, C))
    assert cuts_of(saved(first, "GIF", save_all=True, append_images=rest, duration=1000), rate=1) == [1, 2]


def test_only_the_cuts_inside_a_window_are_given():
    data = filmed(A[:30] + B[:30] + C[:30] + A[60:90])
    assert cuts_of(data, 30 / RATE, 90 / RATE) == [60]
    assert cuts_of(data, 2.2) == [60, 90]


def test_the_scan_goes_on_past_damage():
    data = bytearray(filmed(A + B + C, "mpegts"))
    for packet in range(len(data) // 188 // 8, len(data) // 188 // 8 + 20):
        data[packet * 188 + 30 : packet * 188 + 188] = bytes(range(158))
    assert {100, 200} <= set(cuts_of(data))


@pytest.mark.slow
def test_the_detector_holds_no_more_for_a_longer_video():
    small = [np.asarray(Image.fromarray(frame).resize(SKETCH_SIZE)) for frame in A + B]

    def peak(frames):
        tracemalloc.start()
        cuts = [cut.time for cut in find_cuts(Sketch(n / RATE, small[n % 200]) for n in range(frames))]
        assert [b - a for a, b in pairwise([0, *cuts])] == [4] * (frames // 100 - 1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1200) < 1.2 * peak(400)


@pytest.mark.slow
@needs_real_clips
@pytest.mark.parametrize("path", REAL_CLIPS, ids=lambda path: path.name)
def test_a_real_clip_is_one_shot(path):
    assert cuts_of(path.read_bytes()) == []


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=needs_real_clips)], ids=["made up", "real"])
def test_nineteen_cuts_in_twenty_are_found_with_few_false(is_real):
    clips = [footage(path) for path in REAL_CLIPS] if is_real else [made_up_footage(seed) for seed in range(10)]
    for seed, options in enumerate(ENCODERS.values(), 100):
        edit = random_edit(clips, 101, seed)
        missed, false = edit.judge(cuts_of(filmed(edit.frames, options=options)))
        assert len(missed) <= 5 and len(false) <= 5, (missed, false)
