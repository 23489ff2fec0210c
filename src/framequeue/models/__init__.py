"""The model families, and the interface that they share with a user's own models."""

from framequeue.backends.base import Backend
from framequeue.models.interface import Frames, ImageIds, Model, Params, Request, Unfinished
from framequeue.models.samples import sample_pictures
from framequeue.schema.errors import JobError

__all__ = ["Backend", "Frames", "ImageIds", "JobError", "Model", "Params", "Request", "Unfinished", "sample_pictures"]
