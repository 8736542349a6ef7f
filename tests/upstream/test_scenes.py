"""Kernels that are known to work on the hardware are the emulator's oracle."""

from pathlib import PurePath

import pytest
from scenes import UPSTREAM
from scenes.stage import Stage

EXPERTS = {("race", 895, 1737), ("race", 902, 1741)}
SPLIT_ROWS = (1679, 1693), (1679, 1699)
ONE_ROW, FOUR_ROWS = ((1337, 1416),), ((1337, 1538),)
# Each of these is written up in docs/upstream.md.
ERRORS = {
    "mla_query_16_rows": ("query.py", {("proxy", 662, 707), ("proxy", 673, 707)}),
    "experts_1_row": ("experts.py", EXPERTS | {("race", *lines) for lines in ONE_ROW + SPLIT_ROWS}),
    "experts_1_row_few_blocks": ("experts.py", EXPERTS | {("race", *lines) for lines in ONE_ROW}),
    "experts_4_rows": ("experts.py", EXPERTS | {("race", *lines) for lines in FOUR_ROWS}),
}


@pytest.mark.parametrize("name", UPSTREAM)
def test_matches_float64_with_only_the_known_findings(compilers, name):
    UPSTREAM[name](stage := Stage(compilers))
    errors, (file, expected) = [f for f in stage.findings if f.severity != "advisory"], ERRORS.get(name, ("", set()))
    assert stage.problems == [] and 0 < stage.worst_error <= 1
    assert {(f.kind, *sorted(line for _, line in f.locations)) for f in errors} == expected
    assert all(PurePath(path).name == file for finding in errors for path, _ in finding.locations)
