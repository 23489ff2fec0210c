"""The flat picture that a Photoshop document holds beside its layers."""

from typing import BinaryIO

from PIL import Image
from psd_tools import PSDImage

from framequeue.media.boxes import read_at
from framequeue.media.geometry import Size, reduced
from framequeue.media.pictures.depth import to_8_bit
from framequeue.media.pictures.picture import Picture
from framequeue.media.refusals import unsupported


class PhotoshopPicture(Picture):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        super().__init__((int.from_bytes(read_at(file, 18, 4)), int.from_bytes(read_at(file, 14, 4))))

    def _decode(self, least: Size) -> Image.Image:
        self._file.seek(0)
        if (image := PSDImage.open(self._file).topil()) is None:
            raise unsupported('this Photoshop document has no flat picture; save it with "Maximize Compatibility"')
        return reduced(to_8_bit(image), least)
