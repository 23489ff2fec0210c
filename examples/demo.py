"""`make demo`: sends pictures and a video through the real queue, and prints what comes back.

With a folder as its argument it sends what is in there instead. A second argument gives the labels, with commas.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import av
from PIL import Image, ImageDraw

SAMPLES = Path(__file__).resolve().parents[1] / "build" / "demo"
SHAPES = ["a red circle", "a blue square", "a green triangle"]
EVERYDAY = ["a person", "an animal", "food", "a vehicle", "a building", "a landscape", "a plant", "a document", "space"]


def draw(shape: str, shift: int = 0) -> Image.Image:
    picture = Image.new("RGB", (480, 480), "white")
    _, colour, form = shape.split()
    corners = {"circle": 90, "square": 4, "triangle": 3}[form]
    ImageDraw.Draw(picture).regular_polygon((220 + shift, 250, 170), corners, fill=colour)
    return picture


def make_samples(folder: Path) -> None:
    for shape, ending in zip(SHAPES, ("jpg", "png", "webp"), strict=True):
        draw(shape).save(folder / f"{shape.split()[-1]}.{ending}")
    with av.open(str(folder / "all-three.mp4"), "w") as video:
        stream = video.add_stream("libx264", rate=10, width=480, height=480)
        for shape in SHAPES:
            for step in range(20):
                video.mux(stream.encode(av.VideoFrame.from_image(draw(shape, 2 * step))))
        video.mux(stream.encode())


def submit(*arguments: str, folder: Path) -> int:
    print("\n$ framequeue submit", shlex.join(arguments), flush=True)
    return subprocess.run([sys.executable, "-P", "-m", "framequeue", "submit", *arguments], cwd=folder).returncode


def classify(target: str, labels: list[str], *params: str, folder: Path) -> int:
    pairs = [f"labels={json.dumps(labels)}", "top_k=2", *params]
    return submit("classify", target, *(f"--param={pair}" for pair in pairs), folder=folder)


def main(source: str = "", labels: str = "") -> int:
    if source:
        chosen = [label.strip() for label in labels.split(",") if label.strip()]
        return classify(str(Path(source).expanduser()), chosen or EVERYDAY, folder=Path())
    SAMPLES.mkdir(parents=True, exist_ok=True)
    make_samples(SAMPLES)
    print(f"The sample media is in {SAMPLES}.")
    failed = classify(".", SHAPES, "segment_seconds=2", folder=SAMPLES)
    return failed or submit("embed", "circle.jpg", "--text", SHAPES[0], folder=SAMPLES)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
