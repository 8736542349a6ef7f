import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import ROW_NORM

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.measure import present_gpu
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not present_gpu():
        pytest.skip("needs a supported NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test reads the user's cache, or can reach a real model's endpoint. Suites share $WARPSMITH_TEST_CACHE."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would our children
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["WARPSMITH_CACHE"] = os.environ.get("WARPSMITH_TEST_CACHE") or str(shared / "cache")
    os.environ.setdefault("WARPSMITH_SEED", "tests")
    torch.set_num_threads(1)  # its idle threads spin, and take the cores from the other tests
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "OPENAI_API_KEY": "dummy-key-1234",
        "OPENAI_BASE_URL": "http://127.0.0.1:9/v1",
        "NO_PROXY": "127.0.0.1",
        "WARPSMITH_VLLM_PYTHON": "",  # tests/upstream sets it
    }


@pytest.fixture(scope="session")
def evaluator(_isolated):
    """For the small target in support/row_norm."""
    with Evaluator(find_target(str(ROW_NORM)), Options(GPUS["gb300"])) as opened:
        yield opened


@pytest.fixture
def target_folder(tmp_path) -> Path:
    return shutil.copytree(ROW_NORM, tmp_path / "mon noyau é" / "row_norm")
