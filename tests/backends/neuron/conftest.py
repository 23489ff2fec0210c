import json
import shutil

import pytest

from tests.backends.neuron.host import SDK, install_sdk
from tests.models.generation.checkpoints import qformer_video


@pytest.fixture
def chip(tmp_path, monkeypatch):
    """The fake SDK in this process, with an empty cache. It is the module `torch_neuronx`."""
    monkeypatch.syspath_prepend(SDK)
    monkeypatch.syspath_prepend(install_sdk(tmp_path / "sdk"))
    monkeypatch.setenv("FAKE_NEURON_HOST", str(tmp_path))
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0-1")
    monkeypatch.setenv("FRAMEQUEUE_CACHE", str(tmp_path / "cache"))
    import torch_neuronx

    return torch_neuronx


@pytest.fixture(scope="session")
def video_folder(tmp_path_factory):
    """With the rotary base of Mistral 0.2, since the default would hide one that is misread."""
    qformer_video(folder := tmp_path_factory.mktemp("video"))
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 1e6
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def video_copy(video_folder, tmp_path):
    return shutil.copytree(video_folder, tmp_path / "video")
