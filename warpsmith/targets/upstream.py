"""vLLM's kernels as baselines: finds vLLM's environment, and compiles a model's adapters in it."""

import ast
import os
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warpsmith import vllm_releases
from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.targets import registry
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.model import Model

if TYPE_CHECKING:
    from warpsmith.bundle.compiler import Compiler
    from warpsmith.contracts.spec import Case

VARIABLE = "WARPSMITH_VLLM_PYTHON"
ARCHITECTURES = ("sm_100a", "sm_103a")
"""Those that vLLM runs its specialized decode on."""
_PACKAGES = ("vllm", "quack-kernels", "nvidia-cutlass-dsl")


def vllm_python() -> Path | None:
    """The interpreter that the variable names, or the one that `make test-vllm` has set up whole in a checkout."""
    if (named := os.environ.get(VARIABLE)) is not None:
        return Path(named).expanduser().absolute() if named else None
    own = Path(__file__).parents[2] / ".venv-vllm"
    return own / "bin/python" if (own / "installed").exists() else None


def problem() -> str | None:
    """Why upstream's kernels cannot be compiled here. They are optional, so this stops nothing else."""
    try:
        if python := vllm_python():
            versions(python)
    except InputError as error:
        return str(error)
    return None if python else f"${VARIABLE} does not name vLLM's Python"


def can_compile_for(arch: str) -> bool:
    return arch in ARCHITECTURES and not problem()


@cache
def versions(python: Path) -> str:
    code = f"from importlib.metadata import version; print(*map(version, {_PACKAGES}))"
    try:
        found = subprocess.run([python, "-EP", "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise InputError(f"{python} is not a Python with vLLM installed; check ${VARIABLE}") from None
    if not vllm_releases.is_tested(version := found.split()[0]):
        raise InputError(f"{python} has vLLM {version}, and the adapters are for {vllm_releases.NAMED}")
    return found


@dataclass(frozen=True)
class UpstreamKernel(Candidate):
    """An adapter around one of vLLM's kernels. It compiles in vLLM's environment, and serves timed cases alone."""

    complete_at_launch: tuple[str, ...] = ()
    """Buffers that it requires to be complete when it starts, and may read before its PDL wait."""
    condition: str = "True"
    """On a case's dimensions: where it applies."""

    def serves(self, case: "Case") -> bool:
        from warpsmith.targets.space import Space

        return case.timed and not Space(constraints=[self.condition]).broken_constraint({}, case.dims)


@dataclass(frozen=True)
class RecordedKernel(UpstreamKernel):
    """vLLM's launches for cases whose contract none of its kernels meets. They can be estimated, and no more."""

    target: str = ""
    adapter: UpstreamKernel | None = None
    """It comes first, for the cases that it serves."""

    def serves(self, case: "Case") -> bool:
        return bool(self.adapter and self.adapter.serves(case)) or (case.timed and self.baseline(case) is not None)

    def baseline(self, case: "Case") -> Any:
        """An evaluators.step.plan.Baseline, or None."""
        model = registry.model_of(self.target)
        return model.module("step").baseline(self.target, case) if model else None


def adapter(model: Model, name: str) -> UpstreamKernel | None:
    if not (file := model.folder / "upstream" / f"{name}.py").is_file():
        return None
    source = read_text(file)
    early, condition = _declared(source, "COMPLETE_AT_LAUNCH", ()), _declared(source, "SERVES", "True")
    return UpstreamKernel(source, "", complete_at_launch=early, condition=condition)


def _declared(source: str, name: str, default: Any) -> Any:
    """Read from the text, since only vLLM's environment can import an adapter."""
    match = re.search(rf"(?m)^{name} = (.*)", source)
    return ast.literal_eval(match[1]) if match else default


def tools(python: Path, model: Model) -> object:
    """All that an adapter's code depends on, besides its own text."""
    return versions(python), read_text(model.folder / "upstream/support.py")


def compiler(python: Path, model: Model) -> "Compiler":
    """With no sandbox: it runs only the model's adapters and the user's own vLLM."""
    from warpsmith.bundle.compiler import Compiler, Installation, Limits  # `--help` imports this module

    installation = Installation(preloaded=(f"{model.package}.upstream.support",), roots=(str(model.root),))
    return Compiler(installation, Limits(seconds=300, memory_bytes=16 << 30), trusted_python=python)
