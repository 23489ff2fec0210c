import pytest

from tests.models.generation.driving import load
from tests.models.seed.checkpoints import SEED, options, seed_llama


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    seed_llama(folder := tmp_path_factory.mktemp("seed"))
    return folder


@pytest.fixture(scope="session")
def model(folder):
    return load(SEED, folder / "llama", options=options(folder, steps=2))
