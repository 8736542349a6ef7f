"""A model from another distribution, which the framework knows only through its entry point."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from support import cli

from warpsmith.targets import library, registry

SITE = Path(__file__).parent / "support/tiny_site"
ON_THE_CPU = ("--estimate", "--gpu", "gb300")
IN_VLLM = """
import importlib.metadata, pathlib, sys
sys.path += sys.argv[1:]
from warpsmith_vllm.export.runtime.manifest import Export
[plugin] = importlib.metadata.entry_points(group="vllm.general_plugins")
kind = sys.modules[plugin.load().__module__].deployment_class()
export = Export(pathlib.Path(sys.argv[1], "warpsmith_vllm"))
print(export.damage(), kind.model_validate(dict(export.manifest.deployment)).variants("tiny_gate"))
"""


def look_again():
    for cached in (registry.models, library.installed_device_code, library.installed_host_code):
        cached.cache_clear()
    for name in [name for name in sys.modules if name.startswith("tiny_model")]:
        del sys.modules[name]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Its installed folder."""
    monkeypatch.syspath_prepend(site := shutil.copytree(SITE, tmp_path / "site"))
    look_again()
    yield site / "tiny_model"
    look_again()


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    look_again()


def test_it_is_optimized_exported_and_regressed(package, tmp_path):
    assert {"attn_res", "tiny_gate"} <= {each["name"] for each in cli("targets")[0]}
    result, shown = cli("optimize", "tiny", "--run-dir", tmp_path / "runs", "--trials", 2, *ON_THE_CPU)
    [run] = result["runs"]
    assert run["target"] == "tiny_gate" and "One decode step" in shown
    cli("review", run["run_dir"], "--approve", "best")

    (config := tmp_path / "config.json").write_text(json.dumps({"hidden_size": 512}))
    options = ["--tp", 1, "--rows", 2, "--model-config", config, "--allow-estimated", *ON_THE_CPU]
    wheel = cli("export", run["run_dir"], "--out", tmp_path / "tuned", *options)[0]["wheel"]
    zipfile.ZipFile(wheel).extractall(installed := tmp_path / "vllm")
    assert not list(installed.rglob("kimi_k3"))
    alone = [sys.executable, "-ISc", IN_VLLM, installed, sysconfig.get_path("purelib")]
    assert subprocess.check_output(alone, text=True).strip() == "[] [{'rows': 2, 'hidden': 512}]"

    shipped = cli("export", "--target", "tiny", "--out", tmp_path / "shipped", *options)[0]["wheel"]
    compared, _ = cli("regress", shipped, wheel, "--all", "--tolerance", 100, *ON_THE_CPU)
    assert [(row["target"], row["status"]) for row in compared["cases"] if row["new_us"]] == [("tiny_gate", "same")]
    mixed = cli("export", "--target", "tiny_gate", "--target", "attn_res", "--out", tmp_path, status=2)[0]["error"]
    assert "an export is for one model" in mixed


def test_a_run_holds_all_that_it_needs(package, tmp_path):
    cli("optimize", "tiny_gate", "--run-dir", run := tmp_path / "run", "--trials", 0, *ON_THE_CPU)

    def judged_again(name):
        return cli("regress", name, name, "--all", *ON_THE_CPU, status=int(name != run))[0]["verdict"]

    replace_in(package / "device/gating.py", " * load", " + load")
    assert (judged_again(package / "targets"), judged_again(run)) == ("fail", "pass")
    shutil.rmtree(package.parent)
    look_again()
    assert "tiny" not in registry.models() and judged_again(run) == "pass"
    replace_in(run / "library/host/tiny_model/maths.py", "x * weight", "x")
    assert "maths.py was edited" in cli("review", run, status=2)[0]["error"]


def test_a_kernel_cannot_read_its_references(package, tmp_path):
    kernel = (package / "targets/tiny_gate/kernel.py").read_text()
    for prying, cause in [
        (f"open({str(package / 'maths.py')!r})", "PermissionError"),
        ("import tiny_model.maths", "No module"),
    ]:
        (tmp_path / "kernel.py").write_text(f"{prying}\n{kernel}")
        verdict, _ = cli("evaluate", "tiny_gate", "--kernel", tmp_path / "kernel.py", *ON_THE_CPU, status=1)
        assert cause in verdict["cases"][0]["problem"]


def test_a_faulty_model_is_named(package, tmp_path):
    replace_in(
        package / "deployment.py",
        "from tiny_model.shapes",
        "from tiny_model.maths import gated\nfrom tiny_model.shapes",
    )
    export = ("export", "--target", "tiny", "--out", tmp_path / "out", "--allow-estimated", *ON_THE_CPU)
    assert "a wheel does not carry tiny_model.maths" in cli(*export, status=2)[0]["error"]
    (package / "deployment.py").unlink()
    assert "Tiny has no seams in vLLM" in cli(*export, status=2)[0]["error"]
    (package / "targets/tiny_gate").rename(package / "targets/attn_res")
    look_again()
    assert "both bring 'attn_res'" in cli("targets", status=2)[0]["error"]
    replace_in(package / "model.py", "MODEL =", "OTHER =")
    assert "tiny_model.model:MODEL of tiny-model cannot be loaded" in cli("targets", status=2)[0]["error"]
