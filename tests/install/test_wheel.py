"""The four workflows from a built wheel, in a new environment with the newest DSL, outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROW_NORM, row_norm

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = ("--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", folder)  # so the core is not built again
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, ROOT], check=True)
    [built] = folder.glob("*.whl")
    return built


def test_it_has_every_file(wheel):
    files = (file for file in (ROOT / "warpsmith").rglob("*.*") if not {"core", "__pycache__"} & set(file.parts[-3:]))
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("warpsmith/") and not name.endswith("/")}
    [core] = [name for name in packed if name.endswith(".so")]
    assert packed - {core} == {file.relative_to(ROOT).as_posix() for file in files}


def test_the_four_workflows(wheel, tmp_path):
    (home := tmp_path / "mon dossier é").mkdir()
    subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
    torch = next(line for line in (ROOT / "constraints.txt").read_text().split("\n") if line.startswith("torch"))
    install = [home / "env/bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, wheel, torch, "nvidia-cutlass-dsl>=4.9"], check=True)

    def warpsmith(*arguments, status=0):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        environment["WARPSMITH_CACHE"] = str(tmp_path / "cache")
        done = subprocess.run(
            [home / "env/bin/warpsmith", *arguments, "--json"],
            cwd=home,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    found = {check["name"]: check["found"] for check in warpsmith("doctor")["checks"]}
    assert found["CuTe DSL"].startswith("4.9") and found["ray"] == found["mcp"] == "not installed"
    assert all(Path(each["kernel"]).is_relative_to(home) for each in warpsmith("targets"))
    for target in ("kda_decode", "projection"):
        assert not any(case["warnings"] for case in warpsmith("evaluate", target, "--estimate")["cases"])
    (home / "large.py").write_text(row_norm(("Float32, cfg.warps, byte", "Float32, 60000, byte")).kernel)
    assert "240000" in warpsmith("evaluate", ROW_NORM, "--kernel", "large.py", status=1)["cases"][0]["problem"]

    run = warpsmith("optimize", "attn_res", "--run-dir", "my run", "--trials", "0", "--estimate", "--gpu", "gb300")
    assert run["best_us"] > run["floor_us"]
    warpsmith("review", "my run", "--html", "page.html")
    assert warpsmith("review", "my run", "--approve", "best")["approved"]
    export = warpsmith("export", "my run", "--out", "dist", "--rows", "1", "--allow-estimated", "--estimate")
    assert Path(export["wheel"]).is_file()
    assert warpsmith("regress", "dist", "dist", "--all", "--estimate")["verdict"] == "pass"
