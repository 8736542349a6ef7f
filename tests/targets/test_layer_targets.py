"""The targets of the decode layer at K3's real shapes."""

from dataclasses import replace

import pytest
from support import with_edit_anywhere

from warpsmith.buckets import bucket_of
from warpsmith.contracts.workload import Workload
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.kernels import resident_gemm
from warpsmith.models.kimi_k3.targets.moe_experts import contract as experts
from warpsmith.models.kimi_k3.targets.projection import contract as projection
from warpsmith.targets.target import find_target

pytestmark = pytest.mark.slow
STEPS = ("projection", "mla_decode", "oproj_allreduce", "moe_front", "moe_experts", "moe_tail", "moe_block", "dense_up")
RUNS = [("kda_layer", "gb300"), ("mla_layer", "h100"), *((name, gpu) for name in STEPS for gpu in ("gb300", "h100"))]


@pytest.mark.parametrize(
    ("name", "gpu"), [*RUNS, ("moe_experts", "b200"), ("kda_block", "gb300"), ("kda_block", "h100")]
)
def test_passes_the_quick_tier_with_no_finding(name, gpu):
    with Evaluator(target := find_target(name), Options(GPUS[gpu], workers=1)) as evaluator:
        verdict = evaluator.evaluate(target.candidate())
    assert verdict.verdict == "pass", (verdict.seed, verdict.failure)
    assert not any(case.findings or case.warnings for case in verdict.cases)


@pytest.mark.parametrize("name", STEPS)
def test_doing_nothing_fails(name):
    contract = find_target(name).contract
    workload = Workload(contract, contract.cases[1], seed=1)
    workload.begin_epoch()
    assert workload.judge().problem


@pytest.mark.parametrize(
    ("name", "old", "new", "buffer"),
    [
        ("moe_front", "rKeys = rScores + rBias", "rKeys = rScores + 0 * rBias", "ids["),
        ("moe_front", "4 * thread, rScores)", "4 * thread, rKeys)", "shares["),
        ("moe_tail", "for j in range(TOP)]", "for j in range(TOP - 1)]", "prefix["),
        ("moe_experts", "situ(gate, up)", "situ(up, gate)", "routed["),
        ("mla_decode", "before = token * plan.heads", "before = 0 * plan.heads", "out["),
        ("oproj_allreduce", "how.rows * HIDDEN))", "how.rows * HIDDEN)[:1] * 2)", "prefix["),
        ("moe_block", "old + share * new", "old + new / TOP", "mixed["),
        ("moe_block", "b.saves * (b.num_blocks + 1) - 1", "b.saves * 0 - 1", "blocks["),
        ("moe_block", "Int32(b.has_prefix)", "Int32(1)", "middle["),
        ("kda_block", "own == t - 1, earlier", "own == t, earlier", "attention_out["),
    ],
    ids=[
        "no bias",
        "biased shares",
        "an expert dropped",
        "gate and up swapped",
        "no causal mask",
        "a rank dropped",
        "equal shares",
        "no block saved",
        "a stale prefix",
        "the outputs a token early",
    ],
)
def test_a_shortcut_is_caught(name, old, new, buffer):
    own = (target := find_target(name)).candidate()
    with Evaluator(target, Options(GPUS["gb300"], workers=1)) as evaluator:
        case = replace(target.contract.cases[1], epochs=1)
        [result] = evaluator.check(with_edit_anywhere(own, old, new), [case], seed=1)
    assert result.gate == "numerics" and buffer in result.problem


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("wait_for_count(readers, SENTINEL + PARTS)", "wait_for_count(readers, SENTINEL + PARTS - 1)"),
        ("    second_gemm.publish_x(plan)", "    cute.arch.barrier_arrive(barrier_id=2, number_of_threads=288)"),
    ],
    ids=["the history written before all have read it", "x not fenced for the tensor cores"],
)
def test_a_hand_off_that_the_attention_kernel_cuts_short_is_caught(old, new):
    target = find_target("kda_block")
    result = checked(target.name, with_edit_anywhere(target.candidate(), old, new), target.contract.cases[2])
    assert result.outcome == "fail" and result.findings, result.problem


def configured(name, rows, **config):
    return find_target(name).candidate().with_config("gb300", bucket_of(rows), config, "estimated")


def checked(name, candidate, case):
    with Evaluator(find_target(name), Options(GPUS["gb300"], workers=1)) as evaluator:
        return evaluator.check(candidate, [case], seed=1)[0]


@pytest.mark.parametrize(
    ("shape", "rows", "ring_kb", "streams", "helpers"),
    [
        ("mla-tp16", 13, 208, False, False),
        ("kda-tp16", 21, 144, True, False),
        ("mla-tp8", 32, 208, True, False),
        ("kda-tp8", 3, 104, True, True),
    ],
)
def test_each_way_through_the_resident_gemm_passes(shape, rows, ring_kb, streams, helpers):
    case = projection.make_case(shape, rows, "mixed")
    plan = resident_gemm.make_plan(*case.dims.values(), GPUS["gb300"].sms, ring_kb)
    assert plan.stages and (bool(plan.x_stages), bool(plan.helpers)) == (streams, helpers)
    result = checked("projection", configured("projection", rows, resident=True, ring_kb=ring_kb), case)
    assert result.outcome == "pass" and not result.findings, result.problem


@pytest.mark.parametrize("waits", [True, False])
def test_a_pair_of_blocks_takes_several_experts_only_once_both_have_read_their_sums(waits):
    candidate = configured("moe_experts", 10, least_cluster=2)
    if not waits:
        candidate = with_edit_anywhere(candidate, "wait_for_bytes(s.summed + 1, slot % 2 ^ 1)", "pass")
    result = checked("moe_experts", candidate, experts.make_case(16, 10))
    assert (result.outcome, result.gate) == (("pass", None) if waits else ("fail", "sync")), result.problem
