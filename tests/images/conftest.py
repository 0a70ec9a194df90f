import functools

import pytest

from tests.images.tiny import save_tiny_vlm


@pytest.fixture(scope="session")
def vlm_folder(tmp_path_factory):
    """Saves a tiny checkpoint of a family that sees, once."""

    @functools.cache
    def save(model_type="idefics3"):
        folder = tmp_path_factory.mktemp(model_type)
        save_tiny_vlm(folder, model_type)
        return folder

    return save
