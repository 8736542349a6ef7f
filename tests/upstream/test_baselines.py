import json

import pytest
from support import cli

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import built_in_targets, find_target
from warpsmith.targets.upstream import RecordedKernel


@pytest.mark.parametrize("target", [each.name for each in built_in_targets() if each.upstream()])
def test_evaluate_times_upstream(target):
    verdict, _ = cli("evaluate", target, "--baselines", "--gpu", "gb300", "--estimate")
    assert all(timing["baselines"]["upstream"] > timing["floor_us"] for timing in verdict["timings"])


@pytest.mark.parametrize(
    ("name", "case"), [("mla_decode", "tp8-1x1-8192"), ("moe_experts", "tp8-1"), ("projection", "kda-tp16-32")]
)
def test_a_case_with_no_adapter_gets_upstreams_own_launches(name, case):
    target = find_target(name)
    cases, rivals = [each for each in target.contract.cases if each.name == case], target.baselines("sm_103a")
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        [result] = evaluator.check(target.candidate(), cases, 0, {"upstream": rivals["upstream"]})
    timing = result.timing
    assert (
        timing.floor_us
        < timing.baselines["upstream"]
        == timing.baseline_scenarios["upstream"]["centre"]
        < 3 * timing.us
    )
    assert not isinstance(target.baselines("sm_103a", measured=True).get("upstream"), RecordedKernel)


def test_the_kit_carries_upstream_for_the_timed_cases(tmp_path):
    cli("kit", "--target", "attn_res", "--spread", 0, "--gpu", "gb300", "--out", tmp_path / "kit")
    plan = json.loads((tmp_path / "kit/plan.json").read_text())
    jobs = [job for job in plan["jobs"].values() if job["phase"] == "kernels"]
    assert [("upstream" in job["bundles"]) for job in jobs] == [job["case"]["timed"] for job in jobs]


def test_a_python_without_vllm_is_named(monkeypatch):
    monkeypatch.setenv("WARPSMITH_VLLM_PYTHON", "/bin/false")
    assert "WARPSMITH_VLLM_PYTHON" in cli("evaluate", "attn_res", "--baselines", "--estimate", status=2)[0]["error"]
