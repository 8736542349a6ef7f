"""What earlier versions stored must open whole. A sample is never rewritten: a new format adds one."""

import importlib
import shutil
import subprocess
from pathlib import Path

import pytest
from support import BARRIER, ROW_NORM, SCALED_ROWS, cli, row_norm

from warpsmith.bundle import format as bundle_format
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.gates import run_gates
from warpsmith.export.runtime import manifest
from warpsmith.hardware import GPUS
from warpsmith.runs import store
from warpsmith.targets.target import find_target

STORED = Path(__file__).parent / "stored"
ESTIMATED = ("--estimate", "--gpu", "gb300")


def test_every_version_has_a_sample():
    versions = {"run": store, "bundle": bundle_format, "export": manifest}
    wanted = {f"{name}-{n + 1}" for name, module in versions.items() for n in range(module.FORMAT_VERSION)}
    assert {file.name.partition(".")[0] for file in STORED.iterdir()} == wanted - {"run-1"}  # it was never released


def unpacked(sample, folder):
    subprocess.run(["tar", "-xzf", STORED / f"{sample}.tar.gz", "-C", folder], check=True)
    return folder / "run"


@pytest.mark.parametrize("sample", ["run-2", "run-3"])
def test_a_run_is_reviewed_and_resumed(sample, tmp_path, target_folder):
    listed, _ = cli("review", run := unpacked(sample, tmp_path))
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
    # Those that lead are timed again, by today's model.
    after = cli("review", run)[0]["candidates"][:4]
    assert [each | {"us": 0} for each in after] == [each | {"us": 0} for each in listed["candidates"]]


def resumed(target, run):
    """Its approved start must pass today's gates, with the files that it had."""
    kernel, ledger = (run / "best/kernel.py").read_text(), (run / "ledger.jsonl").read_text()
    listed, _ = cli("review", run)
    assert listed["outdated"] == ["c0"] and listed["candidates"][0]["decision"]["approved"]
    assert not (run / "library").exists(), "to read a run changes nothing"
    result, _ = cli("optimize", target, "--run-dir", run, "--trials", 0, *ESTIMATED)
    assert [(each["id"], each["verdict"]) for each in result["candidates"]] == [("c0", "pass")]
    assert not cli("review", run)[0]["outdated"] and (run / "best/kernel.py").read_text() == kernel
    assert (run / "ledger.jsonl").read_text().startswith(ledger)
    return kernel


def test_a_users_run_that_imports_what_has_since_moved(tmp_path):
    run = unpacked("run-2.my_norm", tmp_path)
    shutil.copy(run / "contract.py", folder := shutil.copytree(run / "best", tmp_path / "my_norm"))
    assert "from warpsmith.contracts.k3 import" in (folder / "contract.py").read_text()
    assert "from warpsmith.kernels.attn_res.kernel import" in resumed(folder, run)
    assert (run / "library/host/warpsmith/contracts/k3.py").is_file()
    assert cli("regress", run, run, "--all", *ESTIMATED)[0]["verdict"] == "pass"
    for gone in ("contracts.k3", "kernels.attn_res", "kernels.hardware_ops"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(f"warpsmith.{gone}")


@pytest.fixture
def _one_case(monkeypatch):
    """Of a full verdict, which would take minutes."""
    monkeypatch.setattr(Evaluator, "cases", lambda self, *_: self.contract.cases[:1])


@pytest.mark.slow
@pytest.mark.usefixtures("_one_case")
def test_a_run_of_a_built_in_target_is_resumed_and_exported(tmp_path):
    kernel = resumed("projection", run := unpacked("run-2.projection", tmp_path))
    assert "hardware_ops" in kernel and "k3" in (run / "contract.py").read_text()
    options = ("--out", tmp_path / "out", "--tp", 16, "--rows", 1, "--allow-estimated", *ESTIMATED)
    export = manifest.Export.from_wheel(Path(cli("export", run, *options)[0]["wheel"]))
    [exported] = export.manifest.kernels
    assert export.read(f"{exported.folder}/kernel.py.txt").decode() == kernel and exported.approval
    assert [variant.verdict for variant in export.manifest.variants] == ["pass"] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("_one_case")
def test_a_kernel_that_imports_other_kernels_and_names_a_dropped_buffer(tmp_path):
    kernel = resumed("moe_tail", run := unpacked("run-2.moe_tail", tmp_path))
    assert "from warpsmith.kernels.projection import kernel" in kernel and "normed" in kernel
    with store.Run(run) as opened, Evaluator(opened.target, Options(GPUS["gb300"])) as evaluator:
        bundle = evaluator.bundle(opened.candidate(opened.best), evaluator.contract.cases[0])
    symbols = {each.symbol for launch in bundle.launches for each in launch.relocations}
    assert "counters" in symbols and "normed" not in symbols, "the plugin gives it today's buffers"


@pytest.mark.parametrize(
    ("sample", "folder"), [("bundle-1.zip", ROW_NORM), ("bundle-2.zip", SCALED_ROWS), ("bundle-3.zip", ROW_NORM)]
)
def test_a_bundle_runs(sample, folder):
    bundle, target = bundle_format.Bundle.from_bytes((STORED / sample).read_bytes()), find_target(str(folder))
    for case in target.contract.cases:
        assert run_gates(target.contract, case, GPUS["gb300"], bundle, target.candidate(), 0).outcome == "pass"


@pytest.mark.parametrize("sample", sorted(STORED.glob("export-*")), ids=lambda path: path.name)
def test_an_export_is_checked_again(sample):
    export = manifest.Export.from_wheel(sample)
    assert not export.damage() and [variant.target for variant in export.manifest.variants] == ["attn_res"] * 2
    result, _ = cli("regress", sample, sample, "--all", "--estimate")
    assert result["verdict"] == "pass" and len(result["cases"]) >= 2
