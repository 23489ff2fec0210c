"""The rows of the table, and how they are printed."""

import math
from dataclasses import dataclass, field

INTERFACES = ("JSON", "form", "compat", "OpenAI", "client", "CLI", "batch")


@dataclass
class Row:
    work: str
    unit: str
    ours: dict[str, float]  # By interface, or under "" where there is none.
    peers: dict[str, float] = field(default_factory=dict)
    ceilings: dict[str, float] = field(default_factory=dict)

    def cells(self) -> list[str]:
        """A ratio is that of the median interface, so that one lucky run does not make it."""
        typical = sorted(self.ours.values())[(len(self.ours) - 1) // 2]
        shares = [f"{self.ours[x] / max(self.ours.values()):.0%}" if x in self.ours else "" for x in INTERFACES]
        fastest_first = sorted(self.peers.items(), key=lambda peer: -peer[1])
        peers = "; ".join(f"{name}: {number(rate)}, **{typical / rate:.2f}x**" for name, rate in fastest_first)
        ceilings = "; ".join(f"{name}: {number(rate)}, {typical / rate:.0%}" for name, rate in self.ceilings.items())
        return [self.work, f"{number(typical)} {self.unit}", *shares, peers, ceilings]


def number(value: float) -> str:
    """To three figures."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


HEAD = ["Work", "framequeue", *INTERFACES, "Peers, and our ratio", "Ceilings, and our share"]
