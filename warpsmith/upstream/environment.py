"""Finds vLLM's environment, and compiles our adapters in it."""

import ast
import os
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warpsmith.errors import InputError
from warpsmith.files import read_text

if TYPE_CHECKING:
    from warpsmith.bundle.compiler import Compiler

VARIABLE = "WARPSMITH_VLLM_PYTHON"
ADAPTERS = Path(__file__).parent / "adapters"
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


@cache
def versions(python: Path) -> str:
    code = f"from importlib.metadata import version; print(*map(version, {_PACKAGES}))"
    try:
        found = subprocess.run([python, "-EP", "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise InputError(f"{python} is not a Python with vLLM installed; check ${VARIABLE}") from None
    if found.split("+")[0].split()[0] != "0.35.0":
        raise InputError(f"{python} has vLLM {found.split()[0]}, and the adapters are for 0.35.0")
    return found


def adapter_source(name: str) -> str:
    return read_text(ADAPTERS / f"{name}.py")


def declared(source: str, name: str, default: Any) -> Any:
    """Read from the text, since only vLLM's environment can import an adapter."""
    match = re.search(rf"(?m)^{name} = (.*)", source)
    return ast.literal_eval(match[1]) if match else default


def compiler(python: Path) -> "Compiler":
    """With no sandbox: it runs only our adapters and the user's own vLLM."""
    from warpsmith.bundle.compiler import Compiler, Limits  # `--help` imports this module

    return Compiler(("warpsmith.upstream.support",), Limits(seconds=300, memory_bytes=16 << 30), trusted_python=python)
