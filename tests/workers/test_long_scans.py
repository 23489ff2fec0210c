"""Finding the cuts of a long video takes long, and is no hang."""

from pathlib import Path

import psutil
import pytest

from tests.limits.making import QUARTERS, long_video
from tests.support.servers import eventually, gone

pytestmark = pytest.mark.slow
SHOTS = {"segments": "shots", "frames": 1}


@pytest.fixture(scope="module")
def four_hours():
    return long_video(240, rate=10)


def decoders(worker):
    return [x for x in psutil.Process(worker.pid).children() if "decoder_process" in " ".join(x.cmdline())]


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def test_four_hours_outlast_the_timeout_in_the_memory_of_four_minutes(site, four_hours):
    site.values["decode_timeout"] = 3
    api = site.start_valkey().listen("api")
    worker = site.worker(api)
    api.run(long_video(4, rate=10), params=SHOTS)
    (decoder,) = decoders(worker)
    before = peak_megabytes(decoder)

    job = api.finished(api.submit(four_hours, params=SHOTS), wait=600)
    found = [(x["start"] / 3600, x["seen"][0][0]) for x in job["result"]["segments"]]
    assert found == [(hour, pytest.approx(colour, abs=3)) for hour, colour in enumerate(QUARTERS)]
    assert job["attempts"] == 1
    assert peak_megabytes(decoder) < before + 20


def test_a_cancel_stops_the_scan(site, four_hours):
    api = site.start_valkey().listen("api")
    (decoder,) = decoders(site.worker(api))
    job = api.submit(four_hours, params=SHOTS)
    eventually(lambda: decoder.cpu_times().user > 2)
    api.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
    eventually(lambda: gone(decoder))
    assert api.run(long_video(1, rate=1))["status"] == "succeeded"
