"""The peer for the queue's own speed: one Celery task a job, with a result backend."""

import os

from celery import Celery

URL = os.environ.get("PLAIN_CELERY_URL")
app = Celery("plain", broker=URL, backend=URL)
app.conf.worker_prefetch_multiplier = 64


@app.task(name="nothing")
def nothing(text):
    return {}
