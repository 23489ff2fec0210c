"""What framequeue is measured against. Peers are installed once, into environments of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from framequeue.local.programs import conda_program
from tests.support.servers import CACHE

TORCH = ["torch==2.14.1", "torchvision==0.29.1"]
ENVIRONMENTS = {
    # It needs the last three for SigLIP and for pictures, but does not say so.
    "infinity": ["infinity-emb[torch,server,vision,logging]==0.0.78", *TORCH, "sentencepiece", "protobuf", "aiohttp"],
    "others": [
        *("daft==0.7.26", "litserve==0.2.19", "torchcodec==1.0.0", "decord==0.6.0", "transformers==5.27.1", *TORCH),
        *("av", "gguf", "pillow", "python-multipart", "sentencepiece", "protobuf"),
    ],
    "scenedetect": ["scenedetect-headless==0.7.2", "av"],
}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def program(environment: str, name: str) -> str:
    home, wanted = CACHE / "peers" / environment, ENVIRONMENTS[environment]
    if not (installed := home / "installed.json").exists() or json.loads(installed.read_text()) != wanted:
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin" / "python", "-m", "pip", "install", "--quiet", *wanted], check=True)
        installed.write_text(json.dumps(wanted))
    return str(home / "bin" / name)


def with_ffmpeg() -> dict[str, str]:
    """The variables by which torchcodec finds its libraries."""
    return {"LD_LIBRARY_PATH": str(conda_program("ffmpeg", "9.0.1", "ffmpeg", CACHE).parents[1] / "lib")}


def command(script: str, order: dict, environment: str = "others") -> list[str]:
    """For a script of this folder, which takes its order as JSON."""
    return [program(environment, "python"), "-P", str(Path(__file__).with_name(script)), json.dumps(order)]


def ask(script: str, order: dict, environment: str = "others", **variables: str) -> dict:
    variables = os.environ | NO_TELEMETRY | variables
    done = subprocess.run(command(script, order, environment), env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return json.loads(done.stdout.splitlines()[-1])
