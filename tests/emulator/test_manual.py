import re
import runpy
from pathlib import Path

import pytest

from warpsmith.emulator import manual

DOCS = Path(__file__).parents[2] / "docs"


def test_the_table_of_instructions_is_current():
    assert (DOCS / "instructions.md").read_text() == manual.page()


def test_the_pytest_example_passes_and_needs_its_barrier(tmp_path):
    page = (DOCS / "emulator.md").read_text()
    example, report = (re.search(rf"```{kind}\n(.*?)\n```", page, re.DOTALL)[1] for kind in ("python", "text"))
    (tmp_path / "safe.py").write_text(example)
    (tmp_path / "test_reverse.py").write_text(example.replace("    cute.arch.sync_threads()\n", ""))
    runpy.run_path(str(tmp_path / "safe.py"))["test_reverse"]("sm_90a")
    with pytest.raises(AssertionError) as failure:
        runpy.run_path(str(tmp_path / "test_reverse.py"))["test_reverse"]("sm_103a")
    assert str(failure.value) == report
