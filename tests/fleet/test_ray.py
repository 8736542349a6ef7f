"""`--ray`, on a real local cluster. Its GPUs are the driver double."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import save_file
from support import FASTER, RANK_SUM, ROW_NORM, command, row_norm, warpsmith

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    (fault := home / "fault").touch()
    variables = {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_worker_niceness": 0,  # or another suite on this machine would starve the workers
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": f"{HERE / 'site'}:{HERE.parent / 'support'}",
        "FLEET_FAULT": fault,
        "FLEET_REFUSALS": home / "refusals",
    }
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        for name, value in (variables | {"RAY_TMPDIR": short}).items():  # its sockets need a short path
            patch.setenv(name, str(value))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        own = os.environ | {"WARPSMITH_CACHE": str(home / "cache")}
        with subprocess.Popen([sys.executable, HERE / "cluster.py"], env=own, **pipes) as cluster:
            address = next(line.strip() for line in cluster.stdout if line.startswith("127.0.0.1:"))
            yield SimpleNamespace(flags=("--ray", address), fault=fault, process=psutil.Process(cluster.pid), home=home)
    assert not (home / "refusals").exists(), (home / "refusals").read_text()


def fresh(tmp_path, first_line):
    (path := tmp_path / "kernel.py").write_text(f"{first_line}\n{row_norm(FASTER).kernel}")
    return "--kernel", path


def test_a_verdict_is_the_same_as_here_and_captures_travel(fleet, target_folder, tmp_path, monkeypatch):
    (target_folder / "captures").mkdir()
    save_file({"x": torch.randn(9, 1024)}, target_folder / "captures" / "real.safetensors")
    contract = target_folder / "contract.py"
    contract.write_text(contract.read_text().replace("make_case(4, timed", 'make_case(4, capture="real", timed'))
    options = ("evaluate", target_folder, "--full", "--estimate", "--gpu", "gb300")
    there, _ = warpsmith(*options, *fleet.flags)
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path / "other cache"))
    assert there == warpsmith(*options)[0] and len(list(fleet.home.glob("cache/captures/*"))) == 1


def test_a_killed_worker_costs_a_retry(fleet, tmp_path):
    arguments = ("evaluate", ROW_NORM, *fresh(tmp_path, "import time; time.sleep(3)"), "--estimate", "--gpu", "gb300")
    with subprocess.Popen(command(*arguments, *fleet.flags, "--json"), stdout=subprocess.PIPE) as process:
        while not (busy := [each for each in fleet.process.children(True) if _runs_a_kernel(each)]):
            assert process.poll() is None
            time.sleep(0.05)
        busy[0].kill()
        assert json.load(process.stdout)["verdict"] == "pass"


def _runs_a_kernel(process):
    """A Ray worker, whose compile server has forked."""
    try:
        return process.cmdline()[0].startswith("ray::") and any(each.children() for each in process.children())
    except (psutil.Error, IndexError):
        return False


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [("illegal", 1, "ILLEGAL_ADDRESS"), ("crash", 3, "worker died"), ("hang", 1, "no answer from the GPU")],
)
def test_a_fault_on_a_gpu_poisons_nothing(fleet, fault, status, words):
    fleet.fault.write_text(fault)
    assert words in warpsmith("evaluate", ROW_NORM, *fleet.flags, status=status)[0]["cases"][-1]["problem"]
    fleet.fault.write_text("")
    assert [each["source"] for each in warpsmith("evaluate", ROW_NORM, *fleet.flags)[0]["timings"]] == ["measured"]


def test_ranks_span_nodes_in_a_placement_group(fleet):
    verdict, _ = warpsmith("evaluate", RANK_SUM, *fleet.flags)
    assert [(each["case"], each["us"]) for each in verdict["timings"]] == [
        ("tp2", pytest.approx(4)),
        ("tp4", pytest.approx(8)),
    ]


def test_a_run_tunes_on_the_cluster_through_a_database(fleet, tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    result, _ = warpsmith(
        "optimize", ROW_NORM, "--run-dir", tmp_path / "run", "--study-url", url, "--estimate", *fleet.flags
    )
    assert result["best_us"] < result["start_us"] and not (tmp_path / "run" / "studies.log").exists()
    tuned, _ = warpsmith("tune", ROW_NORM, "--study-url", url, "--trials", 1, "--estimate", "--gpu", "gb300")
    assert len(tuned["buckets"][0]["trials"]) == 3


def test_no_cluster_is_a_clear_error(fleet):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        refusal, _ = warpsmith("evaluate", ROW_NORM, "--ray", f"127.0.0.1:{unused.getsockname()[1]}", status=2)
    assert "cannot join the Ray cluster" in refusal["error"]
