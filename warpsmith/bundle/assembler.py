"""ptxas and nvdisasm, from their Python packages. The ones on PATH may be too old for the DSL's PTX."""

import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from warpsmith.bundle.format import MAX_PTX_BYTES, Bundle, Launch, Resources
from warpsmith.errors import CandidateError, ToolFault

TIME_LIMIT_S = 120
_PACKAGES = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}
_CROWDED = re.compile(r'("[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z))|;(?![ \t}]*+(?:\n|//))', re.DOTALL)
tools: dict[str, str] = {}
"""Their paths. A process in another environment can be given ours."""


class OldAssembler(ToolFault):
    """ptxas does not know the PTX's version."""


def tool(name: str) -> str:
    package = _PACKAGES[name]
    try:
        if name not in tools:
            tools[name] = next(
                str(file.locate()) for file in importlib.metadata.files(package) or () if file.name == name
            )
        return tools[name]
    except (importlib.metadata.PackageNotFoundError, StopIteration):
        raise ToolFault(f"{name} is missing; install it with `pip install '{package}>=13.4'`") from None


def one_statement_a_line(ptx: str) -> str:
    """The binary names the PTX line of each instruction, and the timing model must tell from it how often that runs."""
    return _CROWDED.sub(lambda match: match[1] or ";\n", ptx)


def assemble(ptx: str, launches: Sequence[Launch], arch: str, warnings: Sequence[str] = ()) -> Bundle:
    if (size := len(ptx.encode())) > MAX_PTX_BYTES:
        raise CandidateError(f"the PTX has {size / 2**20:.1f} MB, over the limit of {MAX_PTX_BYTES >> 20}; unroll less")
    cubin, log = _ptxas(ptx, arch)
    if not cubin:
        raise CandidateError(f"ptxas refused the kernel:\n{log[-2000:]}")
    resources = {part.split("'")[0]: _resources(part) for part in log.split("Compiling entry function '")[1:]}
    if missing := {launch.kernel for launch in launches} - set(resources):
        raise CandidateError(f"the PTX has no kernel {min(missing)}")
    warned = [line.strip() for line in log.splitlines() if line.startswith("ptxas warning")]
    return Bundle(arch, ptx, tuple(launches), cubin, resources, (*warnings, *warned))


def refused_lines(ptx: str, arch: str) -> set[int]:
    return set(map(int, re.findall(r"line (\d+); (?:error|fatal)", _ptxas(ptx, arch)[1])))


@lru_cache(maxsize=8)  # variants that differ in their arguments alone have the same PTX
def _ptxas(ptx: str, arch: str) -> tuple[bytes, str]:
    """The cubin, which is empty if the PTX is refused, and the log."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "code.ptx").write_text(ptx, encoding="utf-8")
        options = ["-v", "-lineinfo", f"-arch={arch}", "code.ptx", "-o", "code.cubin"]
        command = [tool("ptxas"), *options]
        try:
            done = subprocess.run(command, cwd=folder, env={}, capture_output=True, timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            raise CandidateError(f"ptxas did not finish in {TIME_LIMIT_S} s; unroll less") from None
        log = done.stderr.decode(errors="replace")
        if "Unsupported .version" in log:
            raise OldAssembler(f"ptxas must be 13.4 or later. {log[-500:]}")
        if done.returncode < 0 or "could not be opened" in log:
            raise ToolFault(f"ptxas failed (status {done.returncode}). {log[-500:]}")
        return b"" if done.returncode else Path(folder, "code.cubin").read_bytes(), log


def _resources(log: str) -> Resources:
    def number(pattern: str) -> int:
        match = re.search(pattern, log)
        return int(match[1]) if match else 0

    return Resources(number(r"Used (\d+) registers"), number(r"(\d+) bytes spill stores"), number(r"(\d+) bytes smem"))


def nvdisasm(cubin: bytes, *options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "code.cubin").write_bytes(cubin)
        command = [tool("nvdisasm"), "--print-code", *options, "code.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIME_LIMIT_S)
    if done.returncode:
        raise ToolFault(f"nvdisasm failed: {done.stderr[-500:]}")
    return done.stdout


def disassemble(cubin: bytes) -> list[tuple[int, str]]:
    """The SASS, as (source line, instruction or label)."""
    listing, line = [], 0
    for text in nvdisasm(cubin, "--print-line-info").splitlines():
        if match := re.search(r'//## File ".*?", line (\d+)', text):
            line = int(match[1])
        elif match := re.match(r"\s+/\*[0-9a-f]{4,}\*/\s+(?!NOP|\s)(.*?)\s*;|(\.L_x_\d+:|kernel\d+:)", text):
            listing.append((line, match[1] or match[2]))
    return listing
