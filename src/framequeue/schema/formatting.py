"""Times, sizes and addresses as people read them."""

from urllib.parse import unquote, urlsplit


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{int(seconds // 60)} min {int(seconds % 60)} s"


def byte_size(count: int) -> str:
    power = min(5, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{count} bytes"


def shown_address(uri: str) -> str:
    """A file by its path, and a web address without what may be its password or signature."""
    if uri.startswith("file://"):
        return unquote(uri.removeprefix("file://"))
    if uri.startswith(("http://", "https://")):
        try:
            parts = urlsplit(uri)
        except ValueError:
            return uri.partition("?")[0]
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return uri
