"""What an exception from a model's own code means for its job."""

import logging

from framequeue.schema.errors import JobError, TransientError

log = logging.getLogger(__name__)


def model_fault(error: Exception, what: str = "the model failed on a job") -> JobError:
    if isinstance(error, JobError):  # Made anew, since a plug-in's subclass may not unpickle.
        return (TransientError if isinstance(error, TransientError) else JobError)(error.code, error.message)
    log.error(what, exc_info=error)
    return JobError("model_error", f"{type(error).__name__}: {error}")
