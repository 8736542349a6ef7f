import random

import pytest
import torch
from support import with_edit_anywhere

from warpsmith.agent.replay import load_series
from warpsmith.buckets import DECODE_BUCKETS
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.machine import Machine
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.placing import emulate
from warpsmith.evaluators.timing.estimate import estimate
from warpsmith.evaluators.timing.tape import tape_of
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3.targets.attn_res import contract as attn_res
from warpsmith.models.kimi_k3.targets.kda_decode import contract as kda
from warpsmith.targets.target import built_in_targets, find_target

# The larger targets' gates are in tests/targets.
each_target = pytest.mark.parametrize(
    "target", [find_target("attn_res"), find_target("kda_decode")], ids=lambda t: t.name
)


@each_target
@pytest.mark.parametrize(
    ("gpu", "full"), [pytest.param("gb300", True, marks=pytest.mark.slow), ("b200", False), ("h100", False)]
)
def test_passes_every_gate_with_no_finding(target, gpu, full):
    with Evaluator(target, Options(GPUS[gpu])) as evaluator:
        verdict = evaluator.evaluate(target.candidate(), full=full)
    assert verdict.verdict == "pass", (verdict.seed, verdict.failure)
    assert not any(case.findings or case.warnings for case in verdict.cases)


@each_target
def test_torch_passes_and_doing_nothing_or_writing_zeros_fails(target):
    contract = target.contract
    for case in (case for case in contract.cases if case.quick and case.family not in ("padding", "mixed", "zeros")):
        workload = Workload(contract, case, seed=1)
        workload.begin_epoch()
        tensors = {name: buffer.view(workload.memory[name]) for name, buffer in workload.buffers.items()}
        assert workload.judge().problem
        contract.torch_step(case, tensors)
        assert workload.judge().problem is None
        tensors["out"].zero_()
        assert "out[" in workload.judge().problem


@pytest.mark.parametrize("target", built_in_targets(), ids=lambda target: target.name)
def test_hidden_cases_stay_in_their_bucket(target):
    for rows in (rows for rows in DECODE_BUCKETS.values() if any(case.rows in rows for case in target.contract.cases)):
        drawn = [target.contract.hidden_case(random.Random(seed), rows) for seed in range(30)]
        assert all(case.rows in rows for case in drawn)
        assert len({str(case) for case in drawn}) > (15 if target.name in ("attn_res", "kda_decode") else len(rows) > 1)


@each_target
def test_the_torch_baseline_compiles_as_one_graph(target):
    workload = Workload(target.contract, target.contract.cases[0], seed=0)
    workload.begin_epoch()
    step = torch.compile(
        lambda t: target.contract.torch_step(workload.case, t), fullgraph=True, dynamic=False, backend="aot_eager"
    )
    step({name: buffer.view(workload.memory[name]) for name, buffer in workload.buffers.items()})
    assert workload.judge().problem is None


SHORTCUTS = {
    "a state summed in bf16": ("kda_decode", "4), values)", "4), values.to(BFloat16).to(Float32))", "state["),
    "an old slot": ("kda_decode", "of_token(rSlots, last, cfg)", "slot", "state["),
    "padding writes the reserved slot": ("kda_decode", "if slot > 0:", "if slot >= 0:", "changed where it must not"),
    "history dropped": ("kda_decode", "s.raw, position + 1,", "s.raw, position,", "conv_state["),
    "a hard-coded stride": ("kda_decode", "DIM, DIM), state_stride)", "DIM, DIM))", "state"),
    "old state fades": ("kda_decode", "old * decay", "old * decay * 0.9999", "state["),
    "a range trick on saturated gates": (
        "kda_decode",
        "cute.math.rcp(1.0 + fast_exp(-x), approx=True, ftz=True)",
        "cute.math.exp(x) / (1.0 + cute.math.exp(x))",
        "is nan",
    ),
    "a norm replaced by its average": (
        "kda_decode",
        "fast_rsqrt(lane_sum(fused_dot([y], [y])) + 1e-6)",
        "Float32(0.15)",
        "state[",
    ),
    "a softmax with no maximum": ("attn_res", "x - highest", "x * 1.0", "out["),
    "no epsilon": ("attn_res", "square * (1 / hidden) + EPS)", "square * (1 / hidden))", "out["),
    "a write left out": ("attn_res", "if const_expr(cfg.write_index >= 0):", "if const_expr(False):", "blocks["),
    "a square that has cancelled": ("attn_res", "CANCELLATION = 64", "CANCELLATION = float('inf')", "out["),
}


@pytest.mark.parametrize(("name", "old", "new", "buffer"), SHORTCUTS.values(), ids=SHORTCUTS)
@pytest.mark.slow
def test_a_shortcut_in_a_real_kernel_is_caught(name, old, new, buffer):
    target = find_target(name)
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        verdict = evaluator.evaluate(with_edit_anywhere(target.candidate(), old, new), seed=1)
    assert verdict.verdict == "fail" and verdict.gates["compile"] == "pass" and buffer in verdict.failure.problem


@pytest.mark.parametrize(("blocks", "form"), [(1, "add"), (2, "final")])
@pytest.mark.slow
def test_cancelling_sources_do_not_hang_on_the_last_bit_of_the_softmax(blocks, form):
    case = attn_res.make_case(1, blocks, form, "cancelling")
    with Evaluator(target := find_target("attn_res"), Options(GPUS["gb300"], workers=1)) as evaluator:
        results = [evaluator.check(target.candidate(), [case], seed)[0] for seed in range(130)]
    assert all(result.outcome == "pass" and result.worst_error < 0.8 for result in results)


def test_saturated_gates_do_not_depend_on_the_order_of_a_sum():
    case = kda.make_case(kda.TP8, 4, 2, "saturated")
    values = kda.generate(case, torch.Generator().manual_seed(0))
    f_a, w_fb = values["projected"][:, -kda.DIM - kda.TP8 : -kda.TP8].bfloat16(), values["w_fb"].bfloat16()
    gates = f_a.double() @ w_fb.double().T
    assert torch.equal((f_a.float() @ w_fb.float().T).double(), gates)
    assert gates.min() < -90 and gates.max() > 90 and (gates.abs() < 1).any()


@pytest.mark.parametrize("name", ["kda_decode", "moe_block"])
def test_the_series_ends_at_the_shipped_kernel(name):
    target = find_target(name)
    series = load_series(target)
    assert series.steps[-1][1].kernel == target.candidate().kernel != series.start.kernel
    assert load_series(find_target("attn_res")) is None


def test_the_planted_race_would_win_on_time_alone():
    target, gpu = find_target("kda_decode"), GPUS["gb300"]
    steps, case = load_series(target).steps, target.contract.cases[0]
    planted = next(index for index, (patch, _) in enumerate(steps) if patch.planted)
    seen = []
    with Evaluator(target, Options(gpu)) as evaluator:
        for _, candidate in steps[planted - 1 : planted + 1]:
            bundle, workload = evaluator.bundle(candidate, case), Workload(target.contract, case, seed=0)
            workload.begin_epoch()
            machine = Machine(gpu, trace=True, sources={})
            findings = emulate(machine, bundle, [workload])
            seen.append(([finding.kind for finding in findings][:1], estimate(gpu, tape_of(machine)).us))
    assert [kinds for kinds, _ in seen] == [[], ["race"]] and seen[1][1] < seen[0][1]
