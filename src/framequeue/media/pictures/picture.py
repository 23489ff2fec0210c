"""A still picture, whatever its format."""

from abc import ABC, abstractmethod

from PIL import Image

from framequeue.media.colour import ColourTags, to_srgb
from framequeue.media.geometry import Size, least_stored_size, turned
from framequeue.media.refusals import check_pixels, refusing_bad_content
from framequeue.schema.media import MediaInfo


class Picture(ABC):
    def __init__(
        self,
        stored_size: Size,
        turn: Image.Transpose | None = None,
        profile: bytes | None = None,
        tags: ColourTags | None = None,
    ) -> None:
        check_pixels(*stored_size)
        self._stored_size, self._turn, self._profile, self._tags = stored_size, turn, profile, tags
        width, height = turned(stored_size, turn)
        self.info = MediaInfo(kind="image", width=width, height=height)

    def read(self, shown_at: Size | None = None) -> Image.Image:
        """The upright sRGB picture: at full size, or as small as a later resize to `shown_at` allows."""
        with refusing_bad_content():
            image = self._decode(least_stored_size(shown_at, self._turn) if shown_at else self._stored_size)
            image = to_srgb(image, self._profile, self._tags)
            if self._turn is not None:
                image = image.transpose(self._turn)
        image.info = {}  # Whoever saves or shows the result must not apply the orientation or profile again.
        return image

    @abstractmethod
    def _decode(self, least: Size) -> Image.Image:
        """The stored pixels in 8 bits, in an image that is tied to no file. They may be reduced down to `least`."""
