"""Hand freed memory back to the system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """Only glibc needs this, and only it has the call."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
