"""A real RabbitMQ, on loopback only."""

import os
import subprocess
from contextlib import contextmanager

from kombu import Connection

from framequeue.local.programs import conda_program
from tests.support.servers import CACHE, Site, free_port

VERSION = "4.2.5"


@contextmanager
def rabbitmq(folder):
    """Gives its address."""
    program = conda_program("rabbitmq-server", VERSION, "rabbitmq-server", CACHE)
    port = free_port()
    config = f"listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
    (folder / "rabbitmq.conf").write_text(config)
    own = {"CONFIG_FILE": "rabbitmq.conf", "MNESIA_BASE": "data", "LOG_BASE": "log", "ENABLED_PLUGINS_FILE": "plugins"}
    variables = {f"RABBITMQ_{name}": str(folder / path) for name, path in own.items()}
    variables |= {"RABBITMQ_NODENAME": "tests@localhost", "RABBITMQ_DIST_PORT": str(free_port())}
    variables |= {"ERL_EPMD_ADDRESS": "127.0.0.1", "ERL_EPMD_PORT": str(free_port()), "LANG": "C.UTF-8"}
    variables |= {"HOME": str(folder), "PATH": f"{program.parent}:{os.defpath}"}
    variables["RUNNING_UNDER_SYSTEMD"] = "true"  # The script then becomes the server, which so ends with us.
    with Site(folder) as names, Site(folder) as server:
        names.spawn([program.with_name("epmd")], env=variables)  # Or the server would leave a daemon behind.
        server.spawn([program], env=variables, stdout=subprocess.DEVNULL)
        with Connection(url := f"amqp://guest:guest@127.0.0.1:{port}//") as connection:
            connection.ensure_connection(interval_start=0.2, interval_step=0, timeout=120)
        yield url
