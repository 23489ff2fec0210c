from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From one of the makers in `checkpoints` to its folder."""

    @cache
    def made(make):
        make(folder := tmp_path_factory.mktemp(make.__name__))
        return folder

    return made
