"""A service whose processes fail if they take more memory or processor time than they are given."""

import math
import os
from pathlib import Path

import psutil

from tests.support.servers import Site


class Capped(Site):
    def __init__(self, folder):
        super().__init__(folder, catalog=Path(__file__).with_name("catalog.toml"))

    @property
    def environment(self):
        inherited = super().environment
        return inherited | {"PYTHONPATH": os.pathsep.join([inherited["PYTHONPATH"], str(Path(__file__).parents[2])])}

    def serve(self, *models):
        api = self.start_valkey().listen("api")
        for model in models:
            self.worker(api, model, 600)
        return api

    def processes(self):
        roles = [psutil.Process(process.pid) for process in self._processes]
        return roles + [child for role in roles for child in role.children()]

    def allow(self, megabytes, seconds):
        """To each process, beyond what it has taken so far. Unlike a clock's, these seconds ignore other load."""
        for process in self.processes():
            memory, time = process.memory_info().data, math.ceil(sum(process.cpu_times()[:2]))
            process.rlimit(psutil.RLIMIT_DATA, (memory + megabytes * 2**20, psutil.RLIM_INFINITY))
            process.rlimit(psutil.RLIMIT_CPU, (time + seconds, psutil.RLIM_INFINITY))
