"""Runs the API on a socket."""

import socket
from types import FrameType

import uvicorn

from framequeue.api.app import create_app
from framequeue.api.auth.callers import is_loopback
from framequeue.api.connection_limit import CountedConnection, connection_limit
from framequeue.api.service import Service
from framequeue.schema.errors import SetupError
from framequeue.threads import ThreadGroup

STOP_PATIENCE_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {host} port {port}: {error.strerror}; choose another with --port"
        ) from error


def address(listener: socket.socket) -> str:
    """Where a client on this machine finds it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._threads = ThreadGroup(self.stop)
        super().__init__(
            uvicorn.Config(
                create_app(service, self._threads),
                http=CountedConnection,
                ws="none",  # No route takes one, and an upgraded connection would not be counted.
                log_config=None,
                access_log=False,  # It would hold the signatures of upload addresses.
                server_header=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=STOP_PATIENCE_SECONDS,
            )
        )
        self._service = service

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            if not is_loopback(host := listener.getsockname()[0]):
                self._service.callers.require_keys(host)
        connection_limit()
        super().run(sockets)
        self._threads.raise_fault()

    def stop(self) -> None:
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not raise the signal again: the caller has more to stop."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.waiters.close()
        await super().shutdown(sockets)
