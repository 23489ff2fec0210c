"""Edits whose cuts are known, with flashes and quick pans that are none."""

from dataclasses import dataclass, field

import av
import numpy as np
from PIL import Image

RATE = 25
SIZE = (192, 108)


def footage(path, most=400):
    """A clip's first frames, small. Its black ones are left out."""
    with av.open(str(path)) as container:
        decoded = zip(container.decode(video=0), range(most), strict=False)
        frames = [x.to_ndarray(width=SIZE[0], height=SIZE[1], format="rgb24", interpolation="AREA") for x, _ in decoded]
    return [frame for frame in frames if frame.std() > 3]


def made_up_footage(seed, count=100):
    """A scene that drifts, with a patch that crosses it."""
    chance = np.random.default_rng(seed)
    layers = (Image.fromarray(chance.integers(0, 128, (n, 2 * n, 3), np.uint8)).resize((400, 200)) for n in (4, 20))
    scene, frames = sum(map(np.asarray, layers)), []
    for n in range(count):
        frames.append(scene[n // 4 :, n // 2 :][: SIZE[1], : SIZE[0]].copy())
        frames[-1][40:70, n : n + 30] = scene[:30, :30]
    return frames


def mixed(one, other, share):
    return (np.multiply(one, 1 - share) + np.multiply(other, share)).round().astype(np.uint8)


def with_flash(frames, at, strengths):
    lit = [mixed(frame, 255, strength) for frame, strength in zip(frames[at:], strengths, strict=False)]
    return frames[:at] + lit + frames[at + len(lit) :]


def with_pan(frames, at, count, blur):
    """Shows half of each frame's width, and swings across to the other half."""
    width, height = SIZE
    views = []
    for n, frame in enumerate(frames):
        moments = np.clip((n - at + np.linspace(0, blur, 5 if 0 <= n - at < count else 1)) / count, 0, 1)
        lefts = (1 - np.cos(np.pi * moments)) / 4 * width
        boxes = [(left, height / 4, left + width / 2, height * 3 / 4) for left in lefts]
        views.append(np.mean([Image.fromarray(frame).resize(SIZE, box=box) for box in boxes], axis=0).astype(np.uint8))
    return views


@dataclass
class Edit:
    frames: list = field(default_factory=list)
    cuts: list = field(default_factory=list)  # Each a kind, and the first and last frame that may start the new shot.

    def cut_to(self, shot):
        if self.frames:
            self.cuts.append(("cut", len(self.frames), len(self.frames)))
        self.frames += shot

    def dissolve_to(self, shot, count):
        start = len(self.frames) - count
        self.frames[start:] = [mixed(self.frames[start + n], shot[n], (n + 1) / (count + 1)) for n in range(count)]
        self.cuts.append(("dissolve", start, start + count))
        self.frames += shot[count:]

    def fade_to(self, shot, count, through=0):
        """`count` frames out, and as many in."""
        start = len(self.frames) - count
        self.frames[start:] = [mixed(self.frames[start + n], through, (n + 1) / count) for n in range(count)]
        self.cuts.append(("fade", start, start + 2 * count))
        self.frames += [mixed(through, shot[n], (n + 1) / count) for n in range(count)] + shot[count:]

    def judge(self, found):
        """The cuts that no frame number in `found` is within one of, and the numbers that are left over."""
        missed, false = [], list(found)
        for kind, first, last in self.cuts:
            if hits := [number for number in false if first - 1 <= number <= last + 1]:
                false.remove(hits[0])
            else:
                missed.append((kind, first, last))
        return missed, false


def random_edit(clips, shots, seed):
    """Seven in ten of its changes are hard cuts. A third of its shots have a flash or a quick pan."""
    chance, edit, last, room = np.random.default_rng(seed), Edit(), None, 0
    for _ in range(shots):
        clip = clips[last := chance.choice([n for n in range(len(clips)) if n != last])]
        kind = chance.choice(["cut", "dissolve", "fade"], p=[0.7, 0.2, 0.1]) if room >= 6 else "cut"
        overlap = 0 if kind == "cut" else int(chance.integers(6, min(room, 30) + 1))
        count = min(len(clip), overlap + int(chance.integers(12, 75)))
        start = chance.integers(len(clip) - count + 1)
        shot, room = clip[start : start + count], count - overlap - 15
        if room > 20 and (trick := chance.random()) < 0.5:
            at, room = overlap + 10, room - 15
            if trick < 0.25:
                shot = with_flash(shot, at, [[1], [0.7, 0.7], [1, 1, 1], [0.9, 0.6, 0.3, 0.1]][chance.integers(4)])
            else:
                shot = with_pan(shot, at, int(chance.integers(4, 11)), blur=chance.choice([0, 0.5]))
        if kind == "cut":
            edit.cut_to(shot)
        elif kind == "dissolve":
            edit.dissolve_to(shot, overlap)
        else:
            edit.fade_to(shot, overlap, through=chance.choice([0, 0, 255]))
    return edit
