"""What a process needs in order to believe that it runs in the Neuron image."""

import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.support.servers import CACHE

SDK = Path(__file__).with_name("sdk")
VERSIONS = {"neuronx_cc": "2.23.6484.0", "torch_neuronx": "2.9.0.2.12", "neuronx_distributed_inference": "0.8.16251"}
# These take the place of the test environment's. Everything else that they need is there.
OLD_PACKAGES = ["transformers==4.57.6", "huggingface_hub==0.36.2", "tokenizers==0.22.2", "requests==2.34.2"]
NOT_IN_THE_IMAGE = ["accelerate", "bitsandbytes", "diffusers", "fastapi", "onnxruntime", "openvino", "pyarrow"]


def install_sdk(folder, **changes):
    """Only its metadata, and a place for the locks on its cores. The code is in `SDK`."""
    for name, version in (VERSIONS | changes).items():
        (info := folder / f"{name}-0.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return folder


def old_transformers():
    folder = CACHE / "tests" / "-".join(OLD_PACKAGES).replace("==", "-")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not (folder / "complete").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
            subprocess.run([*pip, "--target", folder, *OLD_PACKAGES], check=True)
            (folder / "complete").touch()
    return folder


def image_variables(folder, without=()):
    """For a process with transformers 4.57 and the fake SDK, to which some packages seem not to be installed."""
    hidden = [*NOT_IN_THE_IMAGE, *without]
    # The image's Python is conda-forge's, which lacks that call.
    startup = f"import os, sys\nsys.modules.update(dict.fromkeys({hidden}))\nvars(os).pop('memfd_create', None)\n"
    (install_sdk(folder) / "sitecustomize.py").write_text(startup)
    path = [folder, SDK, old_transformers(), *filter(None, [os.getenv("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, path)), "FAKE_NEURON_HOST": str(folder)}
    return variables | {"PYTHONDONTWRITEBYTECODE": ""}  # Or each process would compile transformers anew.
