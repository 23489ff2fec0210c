"""The compose file's SeaweedFS keeps what it has acknowledged, or does not start."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from tests.support.composed import Composed
from tests.support.servers import eventually


@pytest.fixture
def stack(site):
    """Of SeaweedFS alone."""
    assert site.command("init", "--out", site.folder / ".env").returncode == 0
    stack = Composed(site, site.folder)
    stack.services = {"seaweedfs": stack.services["seaweedfs"]}
    return stack


@contextmanager
def running_on(disk, stack, folder):
    """A client of the store, whose files are on that image. Only what has been synced reaches it within a minute."""
    folder.mkdir(exist_ok=True)
    mounted = subprocess.run(["mount", "-o", "loop,commit=600", disk, folder], capture_output=True, text=True)
    if mounted.returncode:
        pytest.skip(f"cannot mount a disk image: {mounted.stderr}")
    try:
        stack.up()
        variables = stack.services["seaweedfs"]["environment"]
        yield boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{stack.ports['8333']}",
            region_name="us-east-1",
            aws_access_key_id=variables["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=variables["AWS_SECRET_ACCESS_KEY"],
            config=Config(retries={"total_max_attempts": 5}),
        )
    finally:
        if process := stack.processes.pop("seaweedfs", None):
            process.stop()
        subprocess.run(["umount", folder], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mkfs.ext4"), reason="needs mkfs.ext4")
def test_acknowledged_uploads_outlast_a_power_cut(site, stack):
    disk, after, folder = site.folder / "disk", site.folder / "disk-after-the-cut", site.folder / "seaweedfs"
    subprocess.run(["mkfs.ext4", "-q", disk, "256M"], check=True)
    uploads = {f"uploads/{number}": os.urandom(size) for number, size in enumerate([9_000_000, *[10, 50_000] * 10])}
    with running_on(disk, stack, folder) as s3:
        s3.put_object(Bucket="framequeue", Key="older", Body=b"older")
        subprocess.run(["sync", "--file-system", folder], check=True)  # As for a store that has run for a while.
        for key, content in uploads.items():
            s3.put_object(Bucket="framequeue", Key=key, Body=content)
        stack.processes["seaweedfs"].ask_to_stop(signal.SIGSTOP)
        subprocess.run(["cp", "--sparse=always", disk, after], check=True)
    with running_on(after, stack, folder) as s3:
        listed = {found["Key"] for found in s3.list_objects_v2(Bucket="framequeue")["Contents"]}
        assert listed == {"older", *uploads}
        for key, content in uploads.items():
            assert s3.get_object(Bucket="framequeue", Key=key)["Body"].read() == content


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_a_volume_that_cannot_sync_is_refused(site, stack):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        (site.folder / "seaweedfs").symlink_to(memory)
        stack.start("seaweedfs")
        eventually(lambda: stack.processes["seaweedfs"].exit_code == 1, 10)
    assert "cannot sync every write" in stack.log("seaweedfs")
