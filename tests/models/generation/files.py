import numpy as np

from framequeue.media import open_media
from framequeue.models import Frames, Params


def shown_whole(path, frames=10):
    """A file's picture, or the frames that a job takes, at full size."""
    with path.open("rb") as file, open_media(file) as media:
        if media.info.kind == "image":
            return Frames("image", np.array([media.read()]), None)
        times = media.pick(frames, sampling=Params().sampling)
        return Frames("video", np.array([*media.read(times)]), times, (0, media.info.duration))
