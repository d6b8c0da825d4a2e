"""These tests need neither Ray nor pydantic. Run `python -m pytest --confcutdir tests/gpu tests/gpu`."""

import pytest
import torch

from tests.support.tiny_models import adapters, converted, gemma, llama  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def real_gpu(tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MERCURY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
