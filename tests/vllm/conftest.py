"""These tests run in vLLM's environment. They export with warpsmith's own, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from rig import forked
from rig.models import write_config

HERE = Path(__file__).parent
WARPSMITH_PYTHON = HERE.parents[1] / ".venv/bin/python"
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCH_COMPILE_DISABLE": "1",  # on inputs this small, compiling costs more than it saves
    "NUMBA_DISABLE_JIT": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": str(HERE),
}


def succeed(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


class Site(NamedTuple):
    """A model, and the folder that its export is installed in."""

    model: Path
    wheel: Path
    packages: Path


class Bench:
    def __init__(self, folders):
        self.folder = folders.mktemp
        os.environ["WARPSMITH_CACHE"] = os.environ.get("WARPSMITH_TEST_CACHE") or str(self.folder("cache"))
        os.environ.setdefault("WARPSMITH_SEED", "tests")
        os.environ["VLLM_CACHE_ROOT"] = str(self.folder("vllm-cache"))
        find_core = "from warpsmith.emulator import _core; print(_core.__file__)"
        os.environ["RIG_CORE"] = str(Path(succeed(WARPSMITH_PYTHON, "-c", find_core).strip()).parent)

    def export(self, model, *options, full_verdicts=True):
        out = self.folder("export")
        program = ["-m", "warpsmith"] if full_verdicts else ["-P", HERE / "rig/export_variants.py"]
        succeed(
            WARPSMITH_PYTHON,
            *program,
            "export",
            "--out",
            out,
            "--model-config",
            model,
            "--gpu",
            "gb300",
            "--estimate",
            "--allow-estimated",
            *options,
        )
        return self.install(model, out)

    def break_kda(self, site):
        succeed(WARPSMITH_PYTHON, "-P", HERE / "rig/break_wheel.py", site.wheel, out := self.folder("broken"))
        return self.install(site.model, out)

    def install(self, model, out):
        [wheel], packages = out.iterdir(), self.folder("site")
        succeed(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", packages, wheel)
        return Site(model, wheel, packages)

    def python(self, packages, *arguments):
        """A new interpreter."""
        environment = os.environ | {"PYTHONPATH": str(packages)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run([sys.executable, *arguments], env=environment, cwd=self.folder("cwd"), **pipes)

    def module(self, packages, name, *arguments, environment=None):
        """As `python -m`."""
        path = os.pathsep.join(map(str, filter(None, [HERE, packages])))
        environment = {"PYTHONPATH": path} | (environment or {})
        return forked.run(name, arguments, packages, environment, self.folder("cwd"), timeout=1500)

    def serve(self, site, setting=None, *, script="rig.generate", environment=None, fails=False, **options):
        """The result with its log or, if it `fails`, the log alone."""
        options |= {"model": str(site.model), "additional_config": {} if setting is None else {"warpsmith": setting}}
        (path := self.folder("serve") / "options.json").write_text(json.dumps(options))
        done = self.module(site.packages, script, path, environment=environment)
        assert bool(done.returncode) == fails, done.stdout[-6000:]
        return done.stdout if fails else json.loads(path.with_name("result.json").read_text()) | {"log": done.stdout}


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory)


@pytest.fixture(scope="session")
def small(bench):
    model = write_config(bench.folder("model"), hidden=512, heads=2, layers=4, dense_layers=1)
    return bench.export(model, "--tp", 1, "--rows", "1,2,3", "--drafts", 2)
