"""The ways in which people install it, and what is optional."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ROW_NORM

import warpsmith
from warpsmith.emulator import _core
from warpsmith.targets import upstream
from warpsmith.targets.target import find_target

pytestmark = pytest.mark.processes


def install_into(folder):
    folder.mkdir(parents=True)
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "warpsmith" not in package.name or package.suffix == ".dist-info":
            (folder / package.name).symlink_to(package)
    shutil.copytree(Path(warpsmith.__file__).parent, folder / "warpsmith")
    shutil.copy(_core.__file__, folder / "warpsmith/emulator")


@pytest.mark.parametrize("variable", ["PYTHONPATH", "PYTHONUSERBASE"])
def test_packages_that_are_found_only_through_the_environment(tmp_path, variable):
    """As after `pip install --target` and `pip install --user`. A file of the user's beside them stays unreadable."""
    home = tmp_path / "home"
    install_into(Path(sysconfig.get_path("purelib", "posix_user", {"userbase": home})) if "USER" in variable else home)
    (secret := home / "secret.txt").write_text("secret")
    nosy = f"try:\n    open({str(secret)!r})\nexcept PermissionError:\n    pass\nelse:\n    assert False\n"
    (kernel := tmp_path / "kernel.py").write_text((ROW_NORM / "kernel.py").read_text() + nosy)
    done = subprocess.run(
        [sys._base_executable, "-m", "warpsmith", "evaluate", ROW_NORM, "--kernel", kernel, "--estimate"],
        env=os.environ | {variable: str(home), "WARPSMITH_CACHE": str(tmp_path / "cache")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_half_installed_vllm_is_no_baseline(tmp_path, monkeypatch):
    (python := tmp_path / ".venv-vllm/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys._base_executable)
    monkeypatch.setattr(upstream, "__file__", str(tmp_path / "warpsmith/targets/upstream.py"))
    monkeypatch.delenv(upstream.VARIABLE)
    assert upstream.vllm_python() is None
    monkeypatch.setenv(upstream.VARIABLE, str(python))
    assert "is not a Python with vLLM" in upstream.problem()
    assert list(find_target("attn_res").baselines("sm_103a")) == ["shipped"]
