"""What an exception from a model's own code means for its job."""

import logging

from framequeue.jobs.errors import JobError, PassingError

log = logging.getLogger(__name__)


def model_fault(error: Exception, what: str = "the model failed on a job") -> JobError:
    if isinstance(error, JobError):  # Made anew, since a plug-in's subclass may not unpickle.
        return (PassingError if isinstance(error, PassingError) else JobError)(error.code, error.message)
    log.error(what, exc_info=error)
    return JobError("model_error", f"{type(error).__name__}: {error}")
