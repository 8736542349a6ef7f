import shutil

import pytest
from support import BARRIER, FASTER, HOSTILE, row_norm
from support.runs import make_run

from warpsmith.agent.budget import Budget
from warpsmith.agent.options import Limits
from warpsmith.billing import Usage, read_prices
from warpsmith.runs.store import Run


@pytest.fixture(scope="session")
def _original(evaluator, tmp_path_factory):
    """c1 is racy, c2 does not compile, c3 is faster and full of markup, and c4 is c3 tuned."""
    marked_up = ("import cutlass\n", f"import cutlass  # {HOSTILE}\n")
    children = [
        (row_norm((BARRIER, "")), "Drop the barrier"),
        (row_norm(("    inverse =", "    inverse = =")), "A slip"),
        (row_norm(FASTER, marked_up), HOSTILE),
    ]
    folder = make_run(tmp_path_factory.mktemp("run"), evaluator, row_norm(), children, trials=3)
    with Run(folder) as run:
        Budget(run, Limits(), read_prices().of("kimi-k3")).spend(1, Usage(input=1_000_000, output=100_000))
    return folder


@pytest.fixture
def run_folder(_original, tmp_path):
    return shutil.copytree(_original, tmp_path / "a run é")
