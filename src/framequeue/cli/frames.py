"""`framequeue frames`"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from framequeue.cli.render.terminal import printable
from framequeue.media import Video, open_media
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.media import Sampling


def _save(path: Path, folder: Path, count: int, start: float, end: float | None, sampling: Sampling) -> dict[str, Any]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise JobError("input_not_found", f"cannot read the file: {error.strerror}") from error
    with file, open_media(file) as media:
        times = media.pick(count, start, end, sampling=sampling) if isinstance(media, Video) else None
        pictures = media.read(times or []) if isinstance(media, Video) else [media.read()]
        for index, picture in enumerate(pictures):
            picture.save(folder / f"{index:03}.png", compress_level=1)
        return media.info.model_dump() | {"frame_times": times}


def _clear_frames(folder: Path) -> None:
    for old in folder.glob("[0-9][0-9][0-9]*.png"):
        if old.stem.isdigit():
            old.unlink()


def save_all(
    files: list[Path], out: Path, count: int, start: float, end: float | None, *, sampling: Sampling, as_json: bool
) -> bool:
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
            entry = _save(path, folder, count, start, end, sampling)
            line = f"{entry['kind']}, {entry['width']}x{entry['height']}, saved in {folder}"
        except Exception as error:
            fault = error if isinstance(error, JobError) else JobError("decode_failed", f"it failed with {error!r}")
            entry, line, fine = ({"error": {"code": fault.code, "message": fault.message}}, fault.message, False)
        (folder / "media.json").write_text(json.dumps(entry, indent=2) + "\n")
        print(json.dumps({"file": str(path)} | entry) if as_json else printable(f"{path}: {line}"), flush=True)
    return fine
