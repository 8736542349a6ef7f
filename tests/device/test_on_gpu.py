"""These need a real GPU: pytest -m gpu."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import cli

from warpsmith.contracts.workload import Workload
from warpsmith.device import executor
from warpsmith.device.driver import Device
from warpsmith.device.rotation import Rotation
from warpsmith.emulator.machine import Machine
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.measure import present_card, present_gpu
from warpsmith.evaluators.placing import emulate
from warpsmith.targets.target import built_in_targets, find_target

pytestmark = pytest.mark.gpu
ONE_RANK = [target for target in built_in_targets() if target.contract.cases[0].ranks == 1]


def each_of(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


def first_bundle(target):
    with Evaluator(target, Options(present_gpu())) as evaluator:
        return evaluator.bundle(target.candidate(), target.contract.cases[0])


@each_of(built_in_targets())
def test_passes_and_is_measured(target):
    if (ranks := min(case.ranks for case in target.contract.cases if case.timed)) > present_card()["count"]:
        pytest.skip(f"needs {ranks} GPUs")
    with Evaluator(target, Options(present_gpu(), measure=True)) as evaluator:
        verdict = evaluator.evaluate(target.candidate(), full=True)
    assert verdict.verdict == "pass", verdict.failure
    assert all(timing.source == "measured" and timing.us > timing.floor_us for timing in verdict.timings)


@each_of(ONE_RANK)
def test_the_emulator_agrees_with_the_card(target):
    """Not to the bit: ptxas fuses multiplies and adds, and the approximate instructions differ."""
    bundle, device = first_bundle(target), Device()
    on_cpu, on_gpu = (Workload(target.contract, target.contract.cases[0], seed=0) for _ in range(2))
    on_cpu.begin_epoch()
    assert emulate(Machine(present_gpu(), sources={}), bundle, [on_cpu]) == []
    rotation = Rotation(device, on_gpu, 1)
    rotation.begin_epoch()
    device.load(bundle)
    rotation.launch_all(bundle)
    assert rotation.problem_in(0) is None
    for output in (buffer for buffer in on_cpu.buffers.values() if buffer.role == "output"):
        emulated, real = (output.view(each.memory[output.name]) for each in (on_cpu, on_gpu))
        torch.testing.assert_close(emulated, real, rtol=2**-7, atol=1e-5)


@each_of([find_target(name) for name in ("attn_res", "kda_decode", "projection")])
def test_the_torch_baseline_is_timed(target):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    bundles = {"ours": first_bundle(target)}
    results = executor.run_case(Device(), target.contract, target.contract.cases[0], bundles, 0, with_torch=True)
    assert all("samples_us" in result for result in results.values()) and len(results) == 2, results


def test_an_exported_operator_works_under_graphs_and_torch_compile(tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    target = shutil.copytree(Path(__file__).parents[2] / "examples/silu_quant", tmp_path / "silu_quant")
    cli("new", target, "--from", target / "definition.json", "--workloads", target / "workload.jsonl")
    cli("optimize", target, "--run-dir", tmp_path / "run", "--trials", 2)
    cli("review", tmp_path / "run", "--approve", "best")
    wheel = cli("export", tmp_path / "run", "--format", "torch", "--out", tmp_path)[0]["wheel"]
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = shutil.copy(Path(__file__).parents[1] / "support/operator_on_gpu.py", tmp_path / "site")
    assert subprocess.run([sys.executable, script]).returncode == 0
