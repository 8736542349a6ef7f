"""The executor's logic, on the driver double. Its times are made up, so only their handling is tested."""

import pytest
from support import FASTER, PAGED_SUM, SCALED_ROWS, cli, edited, fake_cuda, row_norm

from warpsmith.contracts import search
from warpsmith.device import executor, rounds
from warpsmith.device.driver import Device
from warpsmith.device.jobs import case_job, run_jobs
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.verdict import beats
from warpsmith.hardware import GPUS, gpu_for_card, gpu_named
from warpsmith.targets.target import find_target


def test_contenders_are_interleaved_over_buffers_that_outgrow_the_l2(evaluator, monkeypatch):
    fake = fake_cuda.install(monkeypatch.setattr)
    case = evaluator.contract.cases[0]
    bundles = {"a": evaluator.bundle(row_norm(), case), "b": evaluator.bundle(row_norm(FASTER), case)}
    results = executor.run_case(Device(), evaluator.contract, case, bundles, seed=0)
    assert [len(result["samples_us"]) for result in results.values()] == [rounds.ROUNDS] * 2
    order = ["a" if graph[0].cubin == bundles["a"].cubin else "b" for graph in fake.replayed[::2]]
    assert "".join(order).startswith("abbaabba")
    calls = {work.launches[0].parameters for work in fake.replayed[0]}
    assert len(calls) * evaluator.contract.moved_bytes(case) >= 3 * fake_cuda.L2_BYTES and len(calls) == len(
        fake.replayed[0]
    )
    assert all(work.launches[0].pdl for work in fake.replayed[0]) and not any(data.size for data in fake.memory)


@pytest.mark.parametrize("target", [find_target("attn_res"), find_target("kda_decode")], ids=lambda target: target.name)
def test_built_in_kernels_launch_with_their_clusters_and_strides(target, monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    case = next(case for case in target.contract.cases if case.family == "outliers")
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        bundle = evaluator.bundle(target.candidate(), case)
    assert bundle.launches[0].cluster[0] > 1
    assert executor.run_case(Device(), target.contract, case, {"it": bundle}, seed=0) == {"it": {}}


def test_a_grid_that_follows_the_rows_reaches_the_card(monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    contract = (target := find_target(str(SCALED_ROWS))).contract
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        bundles = {"it": evaluator.bundle(target.candidate(), contract.cases[0])}
    assert executor.run_case(Device(), contract, search.tours(contract)[0], bundles, seed=0) == {"it": {}}
    assert (
        len(executor.run_case(Device(), contract, contract.cases[1], bundles, seed=0)["it"]["samples_us"])
        == rounds.ROUNDS
    )


def test_drawn_calls_reach_the_card_with_their_far_slots(monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    contract, page = (target := find_target(str(PAGED_SUM))).contract, "load(table + row * pages + page, 1)[0]"
    kernels = {"right": target.candidate(), "wrong": edited(PAGED_SUM, (page, f"cutlass.Uint16({page})"))}
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        bundles = {name: evaluator.bundle(each, contract.cases[0]) for name, each in kernels.items()}
    tour = search.tours(contract)[0]
    results = executor.run_case(Device(), contract, tour, bundles, seed=0)
    assert results["right"] == {} and "out[" in results["wrong"]["problem"]
    monkeypatch.setattr(Device, "memory_bytes", lambda _: 1 << 30)  # only the low call fits such a card
    assert executor.run_case(Device(), contract, tour, bundles, seed=0) == {"right": {}, "wrong": {}}


def test_the_interval_of_a_median():
    assert rounds.median_interval(range(21, 0, -1)) == (11, (6, 16))


def test_a_measured_win_must_beat_the_noise(evaluator, use_fake_gpu):
    use_fake_gpu()
    wide = row_norm().with_config("gb300", "2-8", {"warps": 8}, "estimated")  # more instructions, so slower here
    with Evaluator(evaluator.target, Options(GPUS["gb300"], measure=True)) as measuring:
        [timing] = measuring.evaluate(row_norm(), rivals={"same": row_norm(), "wide": wide}).timings
    assert timing.source == "measured" and timing.interval_us[0] < timing.us < timing.interval_us[1]
    assert beats([timing], "wide") and not beats([timing], "same")


@pytest.mark.parametrize(
    ("fault", "outcome", "message"),
    [
        ("wrong", "fail", "on the GPU: out["),
        ("stale_graph", "fail", "after timing, in the CUDA graph"),
        ("illegal", "fail", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("crash", "error", "the GPU worker died"),
    ],
)
def test_a_fault_on_the_gpu_never_falls_back_to_an_estimate(evaluator, use_fake_gpu, fault, outcome, message):
    use_fake_gpu(fault)
    with Evaluator(evaluator.target, Options(GPUS["gb300"], measure=True)) as measuring:
        verdict = measuring.evaluate(row_norm())
    assert (verdict.verdict, verdict.timings) == (outcome, []) and message in verdict.failure.problem


@pytest.mark.processes
def test_a_fault_or_a_hang_costs_one_job(evaluator, use_fake_gpu, tmp_path):
    case = evaluator.contract.cases[1]
    kernels = row_norm(("row * stride", "row * stride * 99")), row_norm()
    jobs = [
        case_job(tmp_path, evaluator.contract, case, {"it": evaluator.bundle(kernel, case)}, 0, 152)
        for kernel in kernels
    ]
    use_fake_gpu()
    faulty, good = run_jobs(tmp_path, jobs)
    assert "ILLEGAL_ADDRESS" in faulty["kernel_fault"] and good == {"contenders": {"it": {}}}
    assert list(run_jobs(tmp_path, jobs, deadline=0)) == [{"skipped": "out of time"}] * 2
    use_fake_gpu("hang")
    [hung] = run_jobs(tmp_path, jobs[1:], seconds=8)
    assert "no answer from the GPU in 8 s" in next(iter(hung.values()))


@pytest.mark.processes
def test_with_a_gpu_present_a_run_is_measured(target_folder, use_fake_gpu, tmp_path):
    use_fake_gpu()
    (target_folder / "space.toml").write_text("[parameters.warps]\nvalues = [2, 8]\ndefault = 8\n")
    result, shown = cli("optimize", target_folder, cwd=tmp_path)
    assert (result["source"], result["best"]) == ("measured", "c1") and "estimated" not in shown
    assert cli("evaluate", target_folder, "--gpu", "h100")[0]["timings"][0]["source"] == "estimated"


def test_each_contender_has_scratch_of_its_own(evaluator, monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    case, seen = evaluator.contract.cases[0], {}
    bundles = {"a": evaluator.bundle(row_norm(), case), "b": evaluator.bundle(row_norm(FASTER), case)}

    class Watched(Device):
        def launch(self, bundle, symbols):
            for name in ("memo", "x"):
                seen.setdefault((bundle.cubin, name), set()).add(symbols[name])
            super().launch(bundle, symbols)

    executor.run_case(Watched(), evaluator.contract, case, bundles, seed=0)
    a, b = (bundle.cubin for bundle in bundles.values())
    assert seen[a, "x"] & seen[b, "x"] and not seen[a, "memo"] & seen[b, "memo"]


@pytest.mark.parametrize(
    ("arch", "product", "sms", "name"),
    [
        ("sm_103a", "NVIDIA GB300", 152, "gb300"),
        ("sm_103a", "NVIDIA B300 SXM6 AC", 148, "b300"),
        ("sm_100a", "NVIDIA GB200", 152, "gb200"),
        ("sm_90a", "NVIDIA H100 80GB HBM3", 132, "h100"),
        ("sm_90a", "NVIDIA H100 PCIe", 114, "h100-pcie"),
        ("sm_90a", "NVIDIA H800 PCIe", 114, "h100-pcie"),
        ("sm_90a", "NVIDIA GH200 480GB", 132, "h200"),
        ("sm_90a", "NVIDIA H20", 78, "h100-78sm"),
    ],
)
def test_a_card_is_known_by_its_real_sms(arch, product, sms, name):
    gpu = gpu_for_card({"arch": arch, "name": product, "sms": sms})
    assert (gpu.name, gpu.sms, gpu.card) == (name, sms, product) and gpu_named(name) == gpu


def test_a_kernel_is_compiled_for_the_cards_sms_and_runs_on_no_other(
    target_folder, use_fake_gpu, monkeypatch, tmp_path
):
    use_fake_gpu()
    monkeypatch.setenv("FAKE_CUDA_CARD", "148 NVIDIA B300 SXM6 AC")
    told = ("    row_norm(x,", "    assert cfg.sms == 148\n    row_norm(x,")
    (kernel := tmp_path / "kernel.py").write_text(row_norm(told).kernel)
    [timing] = cli("evaluate", target_folder, "--kernel", kernel)[0]["timings"]
    assert (timing["source"], timing["hardware"], timing["card"]) == ("measured", "b300", "NVIDIA B300 SXM6 AC")
    with Evaluator(find_target(str(target_folder)), Options(GPUS["gb300"], measure=True)) as misled:
        failure = misled.evaluate(row_norm()).failure
    assert failure.outcome == "error" and "for 152 SMs, and this NVIDIA B300 SXM6 AC has 148" in failure.problem
