"""`warpsmith headline` from end to end, on doubles of the CUDA driver, of Slurm and of vLLM."""

import json
import zipfile

import pytest
from support import cli, fake_cluster, placed_model, warpsmith
from support.serving import flag, starts

pytestmark = pytest.mark.processes


@pytest.fixture
def headline(tmp_path, monkeypatch):
    def run(*options, vllm=(), status=0, nodes=1, **cluster):
        with monkeypatch.context() as patch:
            for name, value in fake_cluster.environment(tmp_path, nodes=nodes, **cluster).items():
                patch.setenv(name, value, prepend=":" if name == "PYTHONPATH" else None)
            own = ["--out", tmp_path / "out", "--head", "127.0.0.1", "--repeats", 1, *options]
            return warpsmith(
                "headline", "weights", *own, status=status, last=["--", "--diary", tmp_path / "diary", *vllm]
            )

    placed_model.install(tmp_path, monkeypatch)
    return run


@pytest.fixture
def wheel(headline, tmp_path):
    return placed_model.export(tmp_path)["wheel"]


def test_one_command_exports_runs_the_kit_on_all_ranks_and_compares(headline, tmp_path):
    found, shown = headline("--target", "tiny", "--tp", 4, nodes=2, vllm=["--trust-remote-code"])
    kit = json.loads((tmp_path / "out/kit/results.json").read_text())["results"]
    assert found["kit_cases"] == len(kit) == 7 and "The kit passed on Emulated GB300 at TP4" in shown
    assert len(kit["placed_sum 2--1-normal"]["contenders"]["kernel"]["samples_us"]) == 21
    [load] = found["loads"]
    assert load["speedups"]["decode_tps"]["value"] == pytest.approx(1) and load["quality"]["verdict"] == "pass"
    assert found["candidate"]["facts"]["gpus"] == 4 and "layers:1x8" in found["candidate"]["facts"]["plugin"]

    servers = starts(tmp_path / "diary")
    heads, others = ([argv for argv in servers if flag(argv, "--node-rank") == node] for node in (0, 1))
    assert not any("--headless" in argv for argv in heads) and others and all("--headless" in argv for argv in others)
    assert all((flag(argv, "-tp"), flag(argv, "--nnodes")) == (4, 2) for argv in servers)
    assert all(json.loads(line)["plugins"] == ["warpsmith"] for line in (tmp_path / "diary").read_text().splitlines())
    assert [
        (flag(argv, "--additional-config"), flag(argv, "--speculative-config").get("synthetic_acceptance_length"))
        for argv in heads
    ] == [
        ({"decode_backend": "latency_specialized", **ours}, length)
        for ours in ({}, {"warpsmith": {}})
        for length in (6, None)
    ]
    assert flag(heads[0], "--speculative-config")["num_speculative_tokens"] == 7
    assert {flag(argv, "--speculative-config")["draft_sample_method"] for argv in heads} == {"probabilistic"}
    for bench in map(json.loads, (tmp_path / "benches").read_text().splitlines()):
        assert (bench["max-concurrency"], bench["random-output-len"], bench["trust-remote-code"]) == ("1", "1000", "")
    assert cli("compare", tmp_path / "out")[0]["loads"] == found["loads"]
    assert cli("cost", tmp_path / "out")[0]["speedup"] == pytest.approx(1)


@pytest.mark.parametrize(("fault", "problem"), [("wrong", "expected"), ("illegal", "rank 1: CudaError")])
def test_a_failed_kit_starts_no_server(headline, wheel, tmp_path, fault, problem):
    error = headline("--wheel", wheel, fault=fault, status=1)[0]["error"]
    assert error.startswith("the kit failed at placed_sum 1--1-normal") and "No server was started" in error
    assert problem in error and not (tmp_path / "diary").exists()
    assert len(json.loads((tmp_path / "out/kit/results.json").read_text())["results"]) == 1


def test_a_kit_whose_ranks_do_not_start_is_no_pass_and_blames_no_kernel(headline, tmp_path):
    error = headline("--target", "tiny", "--tp", 4, "--launcher", "false", status=3)[0]["error"]
    assert "the kit could not run placed_sum" in error and not (tmp_path / "diary").exists()


def test_a_fault_in_the_servers_own_check_stops_it_though_other_kernels_are_active(headline, wheel, tmp_path):
    log = "off, WRONG NUMBERS: rows 1x8\n  projection is ACTIVE"
    found, _ = headline("--wheel", wheel, vllm=["--plugin", log], status=1)
    assert (
        "layers is off, WRONG NUMBERS" in found["error"] and len((tmp_path / "benches").read_text().splitlines()) == 1
    )
    assert not any("--nnodes" in argv for argv in starts(tmp_path / "diary"))


def test_what_is_missing_is_named_before_anything_runs(headline, wheel, tmp_path, monkeypatch):
    def refusal(*options, **cluster):
        return headline(*options, status=2, **cluster)[0]["error"]

    assert "TP16 needs 8 nodes of 2 GPUs. Run this in a Slurm allocation" in refusal(nodes=4)
    assert "no program 'mpiwalk'" in refusal("--launcher", "mpiwalk -n {nodes}")
    assert "has vLLM 0.34.0, and the adapters are for 0.35.0 or 0.36.0" in refusal(release="0.34.0")
    assert "is for TP2, not TP4" in refusal("--wheel", wheel, "--tp", 4)
    assert "export with --drafts 7" in refusal("--wheel", placed_model.export(tmp_path, drafts=3)["wheel"])
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(damaged := tmp_path / "damaged.whl", "w") as copy:
        for name in whole.namelist():
            copy.writestr(name, b"" if "bundles/" in name else whole.read(name))
    assert "edited or truncated" in refusal("--wheel", damaged)
    monkeypatch.setenv("FAKE_CUDA_CARD", "148 NVIDIA B300")
    assert "but the GPU is a NVIDIA B300" in refusal("--wheel", wheel)
    assert not (tmp_path / "out").exists() and not (tmp_path / "diary").exists()
