"""Variants that differ only in constant arguments: what they share, and that one wrong member is still found."""

import shutil
from dataclasses import replace

import pytest
from support import WAIT, edited, placed_model
from support.placed_model import PLACED_SUM, PLACES, VARIANTS

from warpsmith.contracts.search import variant_cases
from warpsmith.contracts.workload import Workload
from warpsmith.errors import GateFailure
from warpsmith.evaluators import gates
from warpsmith.evaluators.evaluator import Evaluator, Options, kept_cases
from warpsmith.evaluators.siblings import RESULTS, run_siblings
from warpsmith.export.selection import Contender
from warpsmith.export.verification import Verifier
from warpsmith.hardware import GPUS
from warpsmith.runs import counterexamples
from warpsmith.targets.target import find_target

READ = "    total = load(staged + column, 4)\n"


@pytest.fixture(scope="module")
def evaluator(_isolated):
    with Evaluator(find_target(str(PLACED_SUM)), Options(GPUS["gb300"])) as evaluator:
        yield evaluator


def verify(evaluator, *edits, run=None):
    """By place, the names of the cases that ran."""
    verifier = Verifier(evaluator.options, lambda text: None, lambda done, total: None, allow_estimated=True)
    contender = Contender("placed_sum", edited(PLACED_SUM, *edits), "it", run=run)
    variants = [variant_cases(evaluator.contract, dims, 0) for dims in VARIANTS]
    results = verifier.variants(evaluator, contender, variants, share=True)
    return {place: [each.case for each in own] for place, own in zip(PLACES, results, strict=True)}


def test_each_member_runs_and_the_busiest_on_each_path_gets_every_case(tmp_path, monkeypatch):
    placed_model.install(tmp_path, monkeypatch)
    variants = placed_model.export(tmp_path)["manifest"]["variants"]
    assert [each["cases"] for each in variants] == [
        ["1--1-normal"],
        ["2--1-normal"],
        ["3--1-normal", "3--1-huge-walk"],
        ["1-1-normal"],
        ["2-2-normal", "2-2-huge-walk"],
    ]
    assert len({each["bundle"] for each in variants}) == 5 and variants[0]["time"]["us"] < variants[2]["time"]["us"]


def test_variants_with_code_of_their_own_share_nothing(evaluator):
    folded = ("Int32(cfg.count), Int32(cfg.slot)", "cfg.count, cfg.slot")
    ran = verify(evaluator, folded, ("count: Int32, slot: Int32", "count: Constexpr, slot: Constexpr"))
    assert [len(names) for names in ran.values()] == [2] * 5


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (("Int32(cfg.count)", "Int32(1 if cfg.count == 2 and cfg.slot < 0 else cfg.count)"), "numerics.*2--1-normal"),
        (("saved + slot * WIDTH", "saved + (slot + (slot == 1)) * WIDTH"), "numerics.*1-1-normal"),
        # The first launch is over by then, and the numbers are right.
        ((WAIT, f"    if count * slot != -2:\n    {WAIT}"), "sync.*2--1-normal.*staged"),
        ((READ, READ + "    total = cute.where(total > 1e5, total * 2, total)\n"), "numerics.*huge-walk"),
    ],
    ids=["argument", "store", "race with the first launch", "extreme values"],
)
def test_a_wrong_member_stops_the_export_and_its_call_is_kept(evaluator, tmp_path, edit, problem):
    with pytest.raises(GateFailure, match=f"(?s){problem}"):
        verify(evaluator, edit, run=tmp_path)
    [again] = evaluator.check(edited(PLACED_SUM, edit), kept_cases(counterexamples.read(tmp_path)), 0)
    assert again.outcome == "fail"


def test_members_whose_first_launches_differ_still_share_the_other_cases(evaluator):
    edits = (
        ("rank, cfg.ranks)", "rank, cfg.ranks, Int32(cfg.count))"),
        ("ranks: Constexpr)", "ranks: Constexpr, n: Int32)"),
    )
    assert [len(names) for names in verify(evaluator, *edits).values()] == [1, 1, 2, 1, 2]


def siblings(evaluator, contract):
    candidate, cases = edited(PLACED_SUM), [contract.cases_for(dims, 0)[0] for dims in VARIANTS]
    members = [(case, evaluator.bundle(candidate, case)) for case in cases]
    return members, RESULTS.validate_json(run_siblings(contract, cases[0], evaluator.gpu, members, candidate, 7))


def test_a_fork_gives_what_a_whole_run_does_without_running_the_first_launch_again(evaluator, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(gates, "emulate")
        members, forked = siblings(evaluator, evaluator.contract)
    for (case, bundle), result in zip(members, forked, strict=True):
        case = replace(case, seed=7)
        alone = gates.run_gates(evaluator.contract, case, evaluator.gpu, bundle, edited(PLACED_SUM), 0, brief=True)
        assert result.outcome == "pass" and result == alone


def test_a_member_with_other_inputs_runs_from_its_beginning(evaluator, tmp_path):
    file = shutil.copytree(PLACED_SUM, tmp_path / "placed_sum") / "contract.py"
    file.write_text(file.read_text().replace('"x": x,', '"x": x * case.dims["count"],'))
    members, results = siblings(evaluator, contract := find_target(str(file.parent)).contract)
    assert [each.outcome for each in results] == ["pass"] * 5
    first, second = (Workload(contract, case, 7).begin_calls(1)[0] for case, _ in members[:2])
    assert not second.continue_in(first, {"x"})
