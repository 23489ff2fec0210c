"""Tells a worker that has stalled from one that is idle or slow."""

import time


class StallDetector:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._moved: dict[str, tuple[int | None, float]] = {}

    def stall(self, signs: dict[str, int | None]) -> str | None:
        """Each sign is a count that should keep rising, or None while it need not. Returns one that has stood still."""
        now = time.monotonic()
        for name, count in signs.items():
            if count is None or name not in self._moved or self._moved[name][0] != count:
                self._moved[name] = count, now
        stood = (name for name, (_, since) in self._moved.items() if now - since > self._patience)
        return next((f"{name} for over {self._patience:g} s" for name in stood), None)
