"""The Celery worker of one model: claim, fetch and decode, batch, run, commit."""
