"""What `doctor` looks at. Any part may be broken, so each check imports what it needs. None uses the network."""

import importlib
import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from warpsmith import vllm_releases
from warpsmith.errors import NEEDS_LINUX, InputError

_MEMORY_GB = 8


@dataclass(frozen=True)
class Check:
    name: str
    state: Literal["ok", "missing", "optional"]
    """Without one that is missing, no kernel can be checked."""
    found: str
    remedy: str = ""


def examine() -> Iterator[Check]:
    ready = True
    for check in _essentials():
        ready &= check.state == "ok"
        yield check
    if ready:
        yield _check("A small kernel", _small_kernel, "Run `warpsmith evaluate TARGET` with WARPSMITH_DEBUG=1.")
    optional = partial(_check, failed="optional")
    yield optional("Memory", _memory, f"A full verdict of a multi-rank target takes up to about {_MEMORY_GB} GB.")
    yield optional("Cache", _cache, "Set WARPSMITH_CACHE to a folder that you can write, or nothing is remembered.")
    yield optional("GPU", _gpu, "Times are estimated. `warpsmith kit` measures them on another machine.")
    yield optional("compute-sanitizer", _sanitizer, "--accept-unknown needs it. It comes with the CUDA toolkit.")
    yield optional("Model key", _key, "Set it for --model. Without a model, `optimize` replays patches and tunes.")
    yield optional(
        "vLLM",
        _vllm,
        f"For upstream's baselines and fixed loads, install vLLM {vllm_releases.NAMED} in another environment, and "
        "name its Python in WARPSMITH_VLLM_PYTHON.",
    )
    for name, use in (("mcp", "`warpsmith mcp`"), ("ray", "--ray")):
        yield optional(name, partial(_package, name), f"For {use}: pip install '{_requirement(name)}'")


def _essentials() -> Iterator[Check]:
    yield _check("System", _system, NEEDS_LINUX)
    packages = {"CuTe DSL": "nvidia-cutlass-dsl", "ptxas": "nvidia-cuda-nvcc", "torch": "torch"}
    for name, package in packages.items():
        if sys.platform == "linux" or package == "torch":
            yield _check(name, partial(_package, package), f"pip install '{_requirement(package)}'")
    yield _check("Emulator", _emulator, "Install warpsmith again on this machine, with a C++20 compiler.")
    yield _check("Sandbox", _sandbox, "Or pass --allow-unsandboxed, best in a throwaway container.")
    yield _check("git", partial(_program, "git"), "A run keeps its candidates in git. Install it.")


def _check(
    name: str, look: Callable[[], str], remedy: str, failed: Literal["missing", "optional"] = "missing"
) -> Check:
    try:
        return Check(name, "ok", look())
    except Exception as error:
        return Check(name, failed, str(error) or repr(error), remedy)


def _requirement(package: str) -> Requirement:
    declared = map(Requirement, importlib.metadata.requires("warpsmith") or ())
    found = next((each for each in declared if each.name == package), Requirement(package))
    found.marker = None
    return found


def _package(name: str) -> str:
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise InputError("not installed") from None
    if not (wanted := _requirement(name).specifier).contains(version, prereleases=True):
        raise InputError(f"{version}, and it must be {wanted}")
    return version


def _system() -> str:
    found = f"{sys.platform} on {platform.machine()}, Python {platform.python_version()}"
    if sys.platform != "linux":
        raise InputError(found)
    return found


def _emulator() -> str:
    importlib.import_module("warpsmith.emulator._core")
    return "built"


def _sandbox() -> str:
    from warpsmith.bundle.sandbox import missing_support

    if missing := missing_support():
        raise InputError(missing)
    return "Landlock and seccomp"


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise InputError("not on the PATH")
    return path


def _small_kernel() -> str:
    from warpsmith.cli.new import SCAFFOLD
    from warpsmith.evaluators.evaluator import Evaluator, Options
    from warpsmith.hardware import GPUS
    from warpsmith.targets.target import Target

    target = Target("doctor", SCAFFOLD)
    with (
        tempfile.TemporaryDirectory() as empty,
        Evaluator(target, Options(GPUS["gb300"], cache_folder=Path(empty), workers=1)) as evaluator,
    ):
        if failure := evaluator.evaluate(target.candidate()).failure:
            raise InputError(f"{failure.outcome} at the {failure.gate} gate: {failure.problem}")
    return "compiled for GB300 in the sandbox, emulated and checked"


def _memory() -> str:
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    if gigabytes < _MEMORY_GB:
        raise InputError(f"{gigabytes:.1f} GB")
    return f"{gigabytes:.0f} GB"


def _cache() -> str:
    from warpsmith.files import cache_folder

    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder(), buffering=0) as file:
        file.write(b"!")
    return f"{cache_folder()}, with {shutil.disk_usage(cache_folder()).free / 1e9:.0f} GB free"


def _gpu() -> str:
    from warpsmith.evaluators.measure import present_card
    from warpsmith.hardware import gpu_for_card

    if not (card := present_card()):
        raise InputError("none, or no driver for CUDA 13")
    return f"{card['count']} x {card['name']}: times are measured for {gpu_for_card(card).name}"


def _sanitizer() -> str:
    from warpsmith.device.jobs import find_sanitizer

    return find_sanitizer() or _program("compute-sanitizer")


def _key() -> str:
    if not os.environ.get("OPENAI_API_KEY"):
        raise InputError("OPENAI_API_KEY is not set")
    return "OPENAI_API_KEY is set"


def _vllm() -> str:
    from warpsmith.targets import upstream

    if not (python := upstream.vllm_python()):
        raise InputError("not found")
    return f"{upstream.versions(python).split()[0]} in {python}"
