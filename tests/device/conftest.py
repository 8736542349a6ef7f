import pytest
from support import fake_gpu_environment


@pytest.fixture
def use_fake_gpu(monkeypatch):
    return lambda fault="": [monkeypatch.setenv(*item) for item in fake_gpu_environment(fault).items()]
