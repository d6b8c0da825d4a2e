"""Needs only the engine and pytest: python -m pytest --confcutdir tests/gpu tests/gpu"""

import pytest
import torch


@pytest.fixture(autouse=True)
def real_gpu(monkeypatch, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    monkeypatch.setenv("MERCURY_CACHE_DIR", str(tmp_path))
