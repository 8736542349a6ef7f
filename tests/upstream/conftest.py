import os

import pytest
from scenes.stage import Compilers

from warpsmith.targets import upstream

VLLM_PYTHON = upstream.vllm_python()


@pytest.fixture(scope="session", autouse=True)
def _with_vllm(_isolated):
    assert VLLM_PYTHON, "these tests need vLLM's environment; run `make test-upstream`"
    os.environ[upstream.VARIABLE] = str(VLLM_PYTHON)


@pytest.fixture(scope="session")
def compilers(_with_vllm):
    yield (opened := Compilers())
    opened.close()
