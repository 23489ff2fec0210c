"""SigLIP and SigLIP 2 at a fixed resolution."""

from framequeue.models.siglip.model import Siglip

__all__ = ["Siglip"]
