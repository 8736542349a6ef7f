"""Kernels that are wrong only for some deployment, at K3's real shapes."""

from dataclasses import replace

import pytest
import torch
from support import with_edit_anywhere
from wrong_kernels import fate_of, mutants_of

from warpsmith.contracts import search
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.gates import run_gates
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3.targets.mla_decode import contract as mla
from warpsmith.targets.library import Library
from warpsmith.targets.target import find_target

pytestmark = pytest.mark.slow
ALONE = Options(GPUS["gb300"], workers=1)
TARGETS = "warpsmith.models.kimi_k3.targets"


def edited(name, *edits):
    source = find_target(name).candidate().kernel
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


@pytest.mark.parametrize(
    "edit",
    [
        None,
        ("kv.entries + slot * ENTRY", "kv.entries + Int32(slot) * ENTRY"),
        ("1.0 / load(kv.scale, 1)[0]", "Float32(1 / 0.37)"),
        ("gate * cute.math.rcp(weight, approx=True, ftz=True), 0.0)", "gate / weight, gate * 0.0)"),
        ("@p ld.global.v2.b32", "ld.global.v2.b32"),
        ("query, plan), splits", "query, plan), Int32(plan.most_splits)"),
        ("(page + 1) * PAGE - length, 0), PAGE)", "(page + 1) * PAGE - length, 0), PAGE) & PAGE"),
    ],
    ids=[
        "as shipped",
        "an offset in 32 bits",
        "a built-in scale",
        "a NaN gate",
        "stale NaN",
        "a stale split",
        "a whole last page",
    ],
)
def test_a_tour_of_mla(edit):
    with Evaluator(target := find_target("mla_decode"), ALONE) as evaluator:
        [tour] = [case for case in search.tours(target.contract) if case.name.startswith("tp8-1x1")]
        candidate = with_edit_anywhere(target.candidate(), *edit) if edit else target.candidate()
        [result] = evaluator.check(candidate, [tour], seed=1)
    assert result.outcome == ("fail" if edit else "pass") and result.gate != "compile", result.problem


@pytest.mark.parametrize("finds_blank_keys", [True, False])
def test_mla_keeps_the_small_weights_beside_a_key_with_no_latents(finds_blank_keys):
    """Each request has only its new tokens, and some of those are all zeros."""
    with Evaluator(target := find_target("mla_decode"), ALONE) as evaluator:
        own, case = target.candidate(), mla.make_case(8, 21, 3, 64, "mixed", epochs=1, moves=("low",))
        candidate = own if finds_blank_keys else with_edit_anywhere(own, "(hidden < UNIT)", "(hidden < -(1 << 30))")
        [result] = evaluator.check(candidate, [case], seed=1)
    assert (result.outcome, result.gate) == (("pass", None) if finds_blank_keys else ("fail", "numerics"))


@pytest.mark.parametrize("guarded", [True, False])
def test_mla_merges_a_split_that_some_tokens_cannot_see(guarded):
    """The last tile has only new tokens, and a split of its own."""
    with Evaluator(target := find_target("mla_decode"), ALONE) as evaluator:
        case = replace(mla.make_case(16, 2, 8, 192), drawn={"lengths": torch.tensor([129, 135])})
        own = target.candidate()
        candidate = own if guarded else with_edit_anywhere(own, "factor, 0.0)", "factor, factor)")
        result = run_gates(target.contract, case, evaluator.gpu, evaluator.bundle(candidate, case), candidate, 1)
    assert (result.outcome, result.gate) == (("pass", None) if guarded else ("fail", "numerics"))


@pytest.mark.parametrize("name", ["moe_front", "moe_tail", "moe_experts", "moe_block", "kda_layer"])
def test_the_shipped_kernel_takes_garbage_and_padding(name):
    with Evaluator(target := find_target(name), ALONE) as evaluator:
        case = replace(target.contract.cases[1], moves=("garbage", "mixed"), epochs=2)
        [result] = evaluator.check(target.candidate(), [case], seed=1)
    assert result.outcome == "pass", result.problem


@pytest.mark.parametrize("triggers_early", [False, True])
def test_a_layer_checks_that_what_a_step_reads_early_has_settled(triggers_early):
    modules, trigger = {}, "    cute.arch.griddepcontrol_launch_dependents()\n"
    if triggers_early:
        first = "    resident_gemm.project(weight, x, out, plan)\n"
        modules[f"{TARGETS}.projection.kernel"] = edited("projection", (first, trigger + first))
    with Evaluator(target := find_target("kda_layer"), ALONE) as evaluator:
        case = replace(target.contract.cases[0], timed=False)
        [result] = evaluator.check(replace(target.candidate(), library=Library(modules)), [case], seed=1)
    assert result.outcome == ("fail" if triggers_early else "pass"), result.problem
    assert not triggers_early or any("attention_slots" in finding.message for finding in result.findings)


@pytest.mark.parametrize(("name", "count"), [("attn_res", 9), ("kda_decode", 18), ("mla_decode", 3), ("moe_tail", 7)])
def test_a_sample_of_the_mutants_is_refused_or_has_a_reason(name, count):
    with Evaluator(target := find_target(name), ALONE) as evaluator:
        mutants = mutants_of(evaluator, count, cases=target.contract.cases[1:2])
        fates = {each.mistake.name: fate_of(evaluator, each) for each in mutants}
    assert len(fates) == count and {fate.kind for fate in fates.values()} <= {"refused", "harmless", "same code"}, fates
    assert sum(fate.kind == "refused" for fate in fates.values()) > count / 2
