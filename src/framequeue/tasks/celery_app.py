"""The Celery app. Its one task, `drain`, carries no job: it only wakes a worker of one model."""

import socket
import ssl

from celery import Celery

from framequeue.settings import Settings
from framequeue.state.connection import SOCKET_TIMEOUT

DRAIN = "framequeue.drain"
# Celery waits for a wake-up with no timeout, and by default the kernel takes two hours to notice a host that has gone.
KEEPALIVE = {"TCP_KEEPIDLE": SOCKET_TIMEOUT, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}


def queue_name(model: str) -> str:
    return f"framequeue.{model}"  # queues.lua reads this list's length.


def celery_app(settings: Settings) -> Celery:
    url = settings.redis_url
    if url.startswith("unix://"):
        url = url.replace("unix://", "redis+socket://").replace("?db=", "?virtual_host=")
    app = Celery("framequeue", set_as_current=False)
    app.conf.update(
        # Not `broker_url`, which a CELERY_BROKER_URL meant for the user's own app would override.
        broker_read_url=url,
        broker_write_url=url,
        broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED} if url.startswith("rediss://") else None,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,  # Or a worker exits when its Redis becomes a replica.
        broker_transport_options={
            # Celery need not redeliver anything, and with this on it exits when Redis restarts under a task.
            "ack_emulation": False,
            "socket_timeout": SOCKET_TIMEOUT,
            "socket_connect_timeout": SOCKET_TIMEOUT,
            "socket_keepalive": not url.startswith("redis+socket"),
            "socket_keepalive_options": {getattr(socket, x): y for x, y in KEEPALIVE.items() if hasattr(socket, x)},
            "max_retries": 0,
        },
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
    )
    return app
