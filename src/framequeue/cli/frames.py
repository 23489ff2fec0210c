"""`framequeue frames`"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from PIL.Image import Image

from framequeue.cli.render.terminal import printable
from framequeue.media import Video, open_media
from framequeue.media.videos.segments import segments, whole_window
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.media import FrameChoice


def _save(path: Path, folder: Path, choice: FrameChoice) -> dict[str, Any]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise JobError("input_not_found", f"cannot read the file: {error.strerror}") from error
    with file, open_media(file) as media:
        if not isinstance(media, Video):
            _save_pictures([media.read()], folder)
            return media.info.model_dump()
        start, end, times = whole_window(media, choice)
        _save_pictures(media.read(times), folder)
        parts = list(segments(media, choice, media.cuts(start, end) if choice.segments else ()))
        pictures = media.read([time for part in parts for time in part.frame_times])
        for number, part in enumerate(parts):
            _save_pictures(islice(pictures, len(part.frame_times)), folder, f"segment-{number:05}-")
        entry = media.info.model_dump() | {"frame_times": times}
        return entry | {"segments": [part._asdict() for part in parts]} if parts else entry


def _save_pictures(pictures: Iterable[Image], folder: Path, prefix: str = "") -> None:
    for index, picture in enumerate(pictures):
        picture.save(folder / f"{prefix}{index:03}.png", compress_level=1)


def _clear_frames(folder: Path) -> None:
    for old in folder.glob("*.png"):
        if re.fullmatch(r"(segment-\d{5}-)?\d{3,}", old.stem):
            old.unlink()


def save_all(files: list[Path], out: Path, choice: FrameChoice, *, as_json: bool) -> bool:
    """Whether every file could be read. A bad one does not stop the rest."""
    files = list(dict.fromkeys(files))
    for name, uses in Counter(path.name for path in files).items():
        if uses > 1:
            raise SetupError(f"{uses} files are named {name}, and would share {out / name}; run them separately")
    fine = True
    for path in files:
        folder = out / path.name
        if folder.is_file():
            raise SetupError(f"{folder} is a file; choose another --out")
    for path in files:
        folder = out / path.name
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "media.json").exists():
            _clear_frames(folder)  # An earlier run may have saved more.
        try:
            entry = _save(path, folder, choice)
            parts = f"segments: {len(entry['segments'])}, " if "segments" in entry else ""
            line = f"{entry['kind']}, {entry['width']}x{entry['height']}, {parts}saved in {folder}"
        except Exception as error:
            fault = error if isinstance(error, JobError) else JobError("decode_failed", f"it failed with {error!r}")
            entry, line, fine = ({"error": {"code": fault.code, "message": fault.message}}, fault.message, False)
        (folder / "media.json").write_text(json.dumps(entry, indent=2) + "\n")
        print(json.dumps({"file": str(path)} | entry) if as_json else printable(f"{path}: {line}"), flush=True)
    return fine
