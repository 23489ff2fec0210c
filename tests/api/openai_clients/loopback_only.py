"""Runs the Python code on stdin, and ends it at its first try to reach anything but this machine."""

import os
import sys


def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if os.fsdecode(host or "localhost") not in ("localhost", "127.0.0.1", "::1"):
        print(f"it tried to reach {host}", file=sys.stderr, flush=True)
        os._exit(1)  # An exception would be caught, and taken for a network that is down.


sys.addaudithook(guard)
exec(sys.stdin.read(), {"__name__": "__main__"})
