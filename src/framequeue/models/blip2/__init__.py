"""Models that show a language model each picture as the answers of a Q-Former: BLIP-2, and a video model like it."""

from framequeue.models.blip2.model import Blip2
from framequeue.models.blip2.video import QFormerVideo

__all__ = ["Blip2", "QFormerVideo"]
