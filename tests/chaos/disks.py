"""Small disks that can be filled: tmpfs mounts that only this run's processes see, and that go when they do."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

UNSHARE = ["unshare", "--map-root-user", "--mount"]
MARK = "CHAOS_OWN_MOUNTS"


def may_mount():
    with tempfile.TemporaryDirectory() as folder:
        trial = [*UNSHARE, "mount", "-t", "tmpfs", "trial", folder]
        return shutil.which("unshare") and subprocess.run(trial, capture_output=True).returncode == 0


def get_own_mounts():
    """Starts this program again in a mount namespace of its own. False where the system does not allow that."""
    if MARK not in os.environ and may_mount():
        os.execvpe("unshare", [*UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {MARK: "1"})
    return MARK in os.environ


@contextmanager
def mounted(folder, megabytes):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "chaos", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(folder):
    assert folder.is_mount(), "only a disk of the run's own may be filled"
    with (filler := folder / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**20))
    try:
        yield
    finally:
        filler.unlink()
