"""From a request to a queued job, and back to its JSON: routing, submitting, the Celery app and the archive."""
