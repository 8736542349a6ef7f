"""What Python takes from the core's tables, and what it must keep in step with them."""

import re
from pathlib import Path

import pytest
from support.ptx import wrap
from warpsmith.emulator._core import Action, Op, Problem, RegionKind

from warpsmith.emulator import meanings
from warpsmith.emulator.findings import Kind
from warpsmith.emulator.launches import load_program


def test_all_that_the_core_reports_has_words():
    assert set(meanings.MEANINGS) == set(Problem)
    assert set(meanings.ACTIONS) == set(Action)
    assert {*meanings.REGIONS, RegionKind.Buffer} == set(RegionKind)


def test_the_manual_explains_every_kind_of_finding():
    section = (Path(__file__).parents[2] / "docs/emulator.md").read_text().split("\n## Findings")[1].split("\n## ")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", section)) == set(Kind)


@pytest.mark.parametrize(
    ("instruction", "op"),
    [
        ("mbarrier.init.b64 [%a], 1", Op.BarrierInit),
        ("mbarrier.init.shared::cta.b64 [%s+8], %t", Op.BarrierInit),
        ("movmatrix.aligned.sync.trans.m8n8.b16 %r0, %t", Op.MoveMatrix),
        ("mbarrier.init.global.b64 [%a], 1", Op.Unknown),
        ("mbarrier.init.shared.b64 [%s]", Op.Unknown),
        ("mbarrier.init.shared.b64 %s, 1", Op.Unknown),
    ],
)
def test_an_instruction_that_its_row_spells(instruction, op):
    operations = load_program(wrap(f"{instruction};"), "kernel0").operations
    assert operations[-3].op == op  # before the kernel's own ret, and the one that the lowering adds
