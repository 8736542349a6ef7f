import json
import os
import subprocess
import sys
import sysconfig

import pytest
from support import cli, fake_gpu_environment

SANITIZER = """#!/bin/sh
tool=$2; while [ "${1#--}" != "$1" ]; do shift 2; done; "$@"
[ $tool = racecheck ] && echo "RACECHECK SUMMARY: 1 hazard" || echo "ERROR SUMMARY: 0 errors"
"""


def run_kit(folder, *arguments, **environment):
    command = [sys.executable, folder / "run.py", *arguments]
    return subprocess.run(command, cwd=folder.parent, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.processes
def test_a_kit_is_measured_and_imported(target_folder, tmp_path):
    kit = tmp_path / "kit"
    written, _ = cli("kit", "--target", target_folder, "--spread", 2, "--gpu", "gb300", cwd=tmp_path)
    assert written["bytes"] < 3e6
    assert "exists already" in cli("kit", cwd=tmp_path, status=2)[0]["error"]

    # With no site, the installed warpsmith is out of reach: the kit must bring all that it imports.
    check = """import sys; sys.path += sys.argv[1:]
import warpsmith.device.kit_runner, warpsmith.device.worker, warpsmith.device.torch_baseline
print(warpsmith.__file__, {"cutlass", "pydantic", "rich", "optuna"} & set(sys.modules))"""
    imported = subprocess.run(
        [sys.executable, "-ISc", check, kit, sysconfig.get_path("purelib")], capture_output=True, text=True
    )
    assert imported.stdout.strip() == f"{kit}/warpsmith/__init__.py set()", imported.stderr
    without_gpu = run_kit(kit, CUDA_VISIBLE_DEVICES="")
    assert without_gpu.returncode == 2 and "no usable GPU" in without_gpu.stderr

    other = run_kit(kit, **fake_gpu_environment(), FAKE_CUDA_CARD="148 NVIDIA B300")
    assert other.returncode == 2 and "152 SMs, but the GPU is a NVIDIA B300: sm_103a with 148" in other.stderr

    (tool := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    tool.chmod(0o755)
    done = run_kit(kit, **fake_gpu_environment(), PATH=f"{tmp_path}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="")
    assert (
        done.returncode == 1
        and "racecheck: RACECHECK SUMMARY: 1 hazard" in done.stdout
        and "memcheck: done" in done.stdout
    )

    result, shown = cli("kit", "--import", "results.json", cwd=tmp_path, status=1)
    assert {"hop_ns", "clusters_of_8", "pdl_boundary_us", "l2_tb_s"} < set(result["ceilings"])
    assert result["emulator"]["row_norm"] == {"identical": 1, "largest_gap": 0}
    assert result["emulator"]["instructions"]["forms"] > 900 and not result["emulator"]["instructions"]["differences"]
    assert json.loads((tmp_path / result["calibration"]).read_text())["gpcs"] == [20, 20, 20, 20, 20, 18, 18, 14, 2]
    *ranked, flagged = result["ranking"]
    assert len(ranked) == 2 and ranked[0]["us"] < ranked[1]["us"] and ranked[0]["timings"][0]["source"] == "measured"
    assert (flagged["name"], flagged["us"]) == ("shipped", None)
    assert "measured on Emulated GB300" in shown and "no torch.compile baseline" in shown
    assert (tmp_path / result["stored"]).read_text() == (tmp_path / "results.json").read_text()

    assert "estimates were off by a median of" in shown and "pairs in the measured order" in shown
    verdict, shown = cli("evaluate", target_folder, "--gpu", "gb300", "--estimate", cwd=tmp_path)
    shipped, _ = cli("evaluate", target_folder, "--gpu", "gb300", "--estimate")
    assert verdict["cases"][0]["timing"]["us"] != shipped["cases"][0]["timing"]["us"] and result["calibration"] in shown
    constants = json.loads((tmp_path / result["calibration"]).read_text())["constants"]
    assert constants["pdl_boundary_us"] == pytest.approx(result["ceilings"]["pdl_boundary_us"], rel=1e-3)
    (tmp_path / result["calibration"]).write_text('{"format": 1}')
    assert "card: Field required" in cli("evaluate", target_folder, cwd=tmp_path, status=2)[0]["error"]

    assert run_kit(kit, "--minutes", "0", **fake_gpu_environment()).returncode == 0
    assert {next(iter(each)) for each in json.loads((tmp_path / "results.json").read_text())["results"].values()} == {
        "skipped"
    }


def test_an_import_ranks_a_run_again_by_measured_time(target_folder, tmp_path):
    run = tmp_path / "run"
    assert cli("optimize", target_folder, "--run-dir", run, "--gpu", "gb300", "--estimate")[0]["best"] == "c1"
    cli("kit", run, cwd=tmp_path)
    assert run_kit(tmp_path / "kit", **fake_gpu_environment()).returncode == 0
    for _ in range(2):  # the double's clock counts instructions, so it prefers the start's fewer warps
        result, _ = cli("kit", "--import", "results.json", cwd=tmp_path)
        assert [each["name"] for each in result["ranking"]] == ["c0", "c1"] and result["best"] == "c0"
    assert (run / "ledger.jsonl").read_text().count('"event": "measured"') == 1
    assert (run / "best" / "tuned.json").read_text().strip() == "{}"

    cli("optimize", target_folder, "--run-dir", tmp_path / "other", "--trials", 0, "--estimate")
    assert "not from a kit of" in cli("kit", "other", "--import", "results.json", cwd=tmp_path, status=2)[0]["error"]
