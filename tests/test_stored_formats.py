"""What earlier versions stored must open whole. A sample is never rewritten: a new format adds one."""

import subprocess
from pathlib import Path

import pytest
from support import BARRIER, cli, row_norm

from warpsmith.bundle import format as bundle_format
from warpsmith.evaluators.gates import run_gates
from warpsmith.export.runtime import manifest
from warpsmith.runs import store

STORED = Path(__file__).parent / "stored"


def test_every_version_has_a_sample():
    versions = {"run": store, "bundle": bundle_format, "export": manifest}
    wanted = {f"{name}-{n + 1}" for name, module in versions.items() for n in range(module.FORMAT_VERSION)}
    assert {file.name.partition(".")[0] for file in STORED.iterdir()} == wanted


@pytest.mark.parametrize("sample", sorted(STORED.glob("run-*")), ids=lambda path: path.name)
def test_a_run_is_reviewed_and_resumed(sample, tmp_path, target_folder):
    subprocess.run(["tar", "-xzf", sample, "-C", tmp_path], check=True)
    listed, _ = cli("review", run := tmp_path / "run")
    assert [c["us"] and round(c["us"], 3) for c in listed["candidates"]] == [2.326, None, 1.83, 1.781]
    assert [c["decision"] and c["decision"]["approved"] for c in listed["candidates"]] == [None, False, None, True]
    shown, text = cli("review", run, "--show", "c1")
    assert f"- {BARRIER}" in shown["diff"] and "race in shared memory" in text
    cli("review", run, "--html", tmp_path / "page.html")

    (target_folder / "contract.py").write_bytes((run / "contract.py").read_bytes())
    with store.Run(run) as opened:
        opened.add(row_norm(("1e-30", "1e-31")), opened.best, "a model", "A later edit")
    resumed, _ = cli("optimize", target_folder, "--run-dir", run, "--trials", 0, "--estimate", "--gpu", "gb300")
    assert [each["verdict"] for each in resumed["candidates"]] == ["pass", "fail", "pass", "pass", "pass"]
    assert cli("review", run)[0]["candidates"][:4] == listed["candidates"]


@pytest.mark.parametrize("sample", sorted(STORED.glob("bundle-*")), ids=lambda path: path.name)
def test_a_bundle_runs(sample, evaluator):
    bundle, contract = bundle_format.Bundle.from_bytes(sample.read_bytes()), evaluator.contract
    assert run_gates(contract, contract.cases[0], evaluator.gpu, bundle, row_norm(), 0).outcome == "pass"


@pytest.mark.parametrize("sample", sorted(STORED.glob("export-*")), ids=lambda path: path.name)
def test_an_export_is_checked_again(sample):
    export = manifest.Export.from_wheel(sample)
    assert not export.damage() and [variant.target for variant in export.manifest.variants] == ["attn_res"] * 2
    result, _ = cli("regress", sample, sample, "--estimate")
    assert result["verdict"] == "pass" and len(result["cases"]) >= 2
