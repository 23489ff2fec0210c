"""Any of transformers' image-text-to-text checkpoints, through its own processor and chat template."""

from framequeue.models.image_text.model import ImageText

__all__ = ["ImageText"]
