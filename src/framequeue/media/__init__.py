"""Bytes to upright sRGB pictures and frames."""

from framequeue.media.opening import open_media
from framequeue.media.pictures.picture import Picture
from framequeue.media.videos.video import Video

__all__ = ["Picture", "Video", "open_media"]
