"""What a file's name suggests. Only its content says what it is."""

import mimetypes
import re
from functools import lru_cache

SIDECARS = {"xmp", "aae", "db", "ini", "thm", "lrv", "md", "srt", "vtt", "nfo", "log", "yaml", "yml", "toml"}
SIDECARS |= {"tsv", "jsonl", "ndjson", "parquet", "xlsx", "md5", "sha256", "crc"}
# Python's own table lacks these, or has them as something else, unless the host's adds them.
KINDS = dict.fromkeys(("mkv", "m4v", "ts", "mts", "m2ts", "flv", "wmv", "mxf", "ogv", "3gp", "3gpp", "3g2"), "video")
KINDS |= dict.fromkeys(("h264", "264", "h265", "265", "hevc", "dv", "mjpeg", "mjpg", "dav", "vob", "m2v"), "video")
KINDS |= dict.fromkeys(("webp", "jfif", "avif", "heic", "heif", "jxl", "psd", "psb", "apng"), "image")
KINDS |= dict.fromkeys(("dng", "nef", "nrw", "cr2", "cr3", "crw", "arw", "raf", "orf", "rw2", "pef", "srw"), "image")
SYSTEM_FOLDERS = ("@eaDir", "__MACOSX", "$RECYCLE.BIN", "lost+found")


def named_kind(name: str) -> str | None:
    """`image`, `video` or `sidecar`, by the ending."""
    return _kind(name.rpartition(".")[2].lower()) if "." in name else None


def address_kind(url: str) -> str | None:
    """A `?` starts a query in a web address, and is part of the name in any other."""
    return named_kind(url.partition("?")[0] if url[:4].lower() == "http" else url)


@lru_cache(1024)
def _kind(ending: str) -> str | None:
    media_type = f"{KINDS[ending]}/" if ending in KINDS else mimetypes.guess_type(f"file.{ending}")[0] or ""
    if ending in SIDECARS or re.match(r"text/(plain|csv|html|xml)|audio/|application/(json|pdf|xml|zip)", media_type):
        return "sidecar"
    return next((kind for kind in ("image", "video") if media_type.startswith(kind)), None)


def why_passed_over(path: str) -> str | None:
    """For a path below a folder or a prefix."""
    if not path or path.endswith(("/", "_$folder$")):
        return "folder_marker"
    if any(part.startswith(".") or part in SYSTEM_FOLDERS for part in path.split("/")):
        return "hidden"
    return "sidecar" if named_kind(path) == "sidecar" or path.rpartition("/")[2] == "_SUCCESS" else None
