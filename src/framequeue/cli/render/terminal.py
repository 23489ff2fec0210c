"""Text that is safe to print."""

import sys


def printable(text: str) -> str:
    """A name or a label must not move the cursor or recolour the terminal."""
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
