"""Valkey servers on loopback ports, as a hosted service has them."""

import socket
import threading
from contextlib import suppress

import redis

from framequeue.local.valkey import find_program
from tests.support.servers import CACHE, eventually, free_port


class Node:
    def __init__(self, site, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        (folder := site.folder / f"node-{self.port}").mkdir()
        (folder / "valkey.conf").write_text(f"bind 127.0.0.1\nport {self.port}\nlogfile log\n")
        self.process = site.spawn([find_program(folder, CACHE), "valkey.conf", *map(str, options)], cwd=folder)
        self.client = redis.Redis.from_url(self.url, decode_responses=True)
        eventually(self._listens, alive=self.process)

    def _listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class Endpoint:
    """Like a name in DNS: a new connection goes to `node`, and an open one stays where it is."""

    def __init__(self, node):
        self.node = node
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=[self._listener.accept()[0]], daemon=True).start()

    def _join(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self.node.port)) as server:
            threading.Thread(target=self._copy, args=[server, client], daemon=True).start()
            self._copy(client, server)

    @staticmethod
    def _copy(source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
