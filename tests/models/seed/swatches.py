"""A plug-in that returns pictures."""

import time
from pathlib import Path
from typing import ClassVar

from PIL import Image

from framequeue.models import Model, Params


class SwatchParams(Params):
    note: str = ""
    gate: str | None = None  # The result waits, just before it is stored, until this file exists.

    def finish(self, result):
        if self.gate:
            Path(self.gate + ".entered").touch()
            while not Path(self.gate).exists():
                time.sleep(0.01)
        return result


class Swatches(Model):
    tasks: ClassVar = {"swatch": SwatchParams}
    size = (2, 2)

    def run(self, batch):
        return [{"note": x.params.note, "first": {"swatch": Image.fromarray(x.media[0].pixels[0])}} for x in batch]
