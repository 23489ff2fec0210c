"""Runs the services of docker-compose.yml as plain processes, with that file's own commands and variables.

Only what a container would supply is changed: host names become loopback, and ports and folders become private ones.
"""

import json
import os
import random
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from framequeue.local.programs import conda_program
from framequeue.processes import python_command
from tests.support.servers import CACHE, NO_AWS, eventually

ROOT = Path(__file__).parents[2]
GRPC_OFFSET = 10_000  # SeaweedFS also listens this far above each of its ports.
PORTS = ("6379", "8000", "8080", "8333", "8888", "9333")
PROGRAMS = {"valkey": ("valkey-server", "valkey-server"), "seaweedfs": ("seaweedfs", "weed")}


def compose_config(project, *options):
    """The file as compose reads it beside the .env in `project`."""
    command = [conda_program("docker-compose", "5.5.1", "docker-compose", CACHE), "--project-directory", project]
    command += ["--file", ROOT / "docker-compose.yml", *options, "config", "--format", "json"]
    return subprocess.run(command, env={"HOME": str(project)}, capture_output=True, text=True)


def services(project, *options):
    config = compose_config(project, *options)
    assert config.returncode == 0, config.stderr
    return json.loads(config.stdout.replace("$$", "$"))["services"]


def _free_ports():
    for port in random.sample(range(12_000, 22_000), 200):  # Below those that the kernel hands out.
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + GRPC_OFFSET)),
        ):
            yield str(port)


class Composed:
    def __init__(self, site, project):
        self.services = services(project)
        self.ports = dict(zip(PORTS, _free_ports(), strict=False))
        self.processes = {}
        self._site, self._project = site, project

    def up(self):
        """Starts each service that is not running, once those that it depends on are healthy."""
        while waiting := [name for name in self.services if name not in self.processes]:
            ready = [x for x in waiting if self.services[x].get("depends_on", {}).keys() <= self.processes.keys()]
            for name in ready:
                self.start(name)
            for name in ready:
                eventually(lambda name=name: self.healthy(name), 120, alive=self.processes[name])

    def healthy(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        command = self._command(name, words if kind == "CMD" else ["sh", "-c", *words])
        return subprocess.run(command, env=self._environment(name), capture_output=True).returncode == 0

    def log(self, name):
        return (self._project / f"{name}.log").read_text()

    def start(self, name):
        service, home = self.services[name], self._project / name
        (home / "data").mkdir(parents=True, exist_ok=True)
        if not (entrypoint := service.get("entrypoint")):
            dockerfile = (ROOT / service["build"]["dockerfile"]).read_text()
            entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
        command = self._command(name, entrypoint + service["command"])
        with (self._project / f"{name}.log").open("ab") as log:
            options = {"env": self._environment(name), "cwd": home, "stdout": log, "stderr": log}
            self.processes[name] = self._site.spawn(command, **options)

    def _command(self, name, words):
        program, *arguments = (self._outside(name, word) for word in words)
        if program == "framequeue":
            return python_command(program, *arguments)
        return [program, *arguments]

    def _path(self, name):
        """With the release that the service's image has."""
        if name not in PROGRAMS:
            return os.environ["PATH"]
        package, program = PROGRAMS[name]
        version = re.search(r":([\d.]+)", self.services[name]["image"])[1]
        return os.pathsep.join([str(conda_program(package, version, program, CACHE).parent), os.environ["PATH"]])

    def _environment(self, name):
        given = {x: self._outside(name, value) for x, value in self.services[name]["environment"].items()}
        host = {"PATH": self._path(name), "PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(self._project / name)}
        return host | NO_AWS | given

    def _outside(self, name, text):
        home = self._project / name
        folders = {"/data": home / "data", "/tmp": home / "tmp"}
        folders |= {x["target"]: x["source"] for x in self.services[name]["volumes"] if x["type"] == "bind"}
        text = re.sub(r"0\.0\.0\.0|\b(valkey|seaweedfs)(?=:\d)", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: self.ports[port[0]], text)
        return re.sub(rf"(?<![^= ])({'|'.join(folders)})(?![^/\s])", lambda folder: str(folders[folder[0]]), text)
