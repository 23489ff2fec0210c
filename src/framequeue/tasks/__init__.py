"""From a request to a queued job: routing, checking, submitting, and the Celery app."""
