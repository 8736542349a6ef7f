"""What the drivers share. They run in vLLM's environment, under `warpsmith check`.

warpsmith check --python .venv-vllm/bin/python benchmarks/upstream_programs/DRIVER.py [CASE ...]
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import logging
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cutlass.cute
import torch
from torch import Tensor

from warpsmith.emulator.check.ranks import Ranks as Ranks
from warpsmith.models.kimi_k3.upstream.step.imports import DEVICE as DEVICE
from warpsmith.models.kimi_k3.upstream.step.imports import stand_in as stand_in
from warpsmith.models.kimi_k3.upstream.step.imports import upstream as upstream
from warpsmith.models.kimi_k3.upstream.step.modules import BETA as BETA
from warpsmith.models.kimi_k3.upstream.step.modules import LINEAR_BETA as LINEAR_BETA

HIDDEN, LATENT, EXPERTS, TOP = 7168, 3584, 896, 16
BF16, F32, FP8, I32, I64 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int32, torch.int64
ARMED = -(1 << 31)
"""What a mailbox's words hold until they are published."""

_POOL = 1_000_003  # a prime, so that no two rows of a large tensor are alike

Case = Callable[[], None]
_cases: dict[str, tuple[Case, bool]] = {}
_compiled: dict[Any, Any] = {}


def _virtual_gpu() -> Any:
    if not (session := sys.modules.get("warpsmith.emulator.check.session")):
        raise SystemExit("run this under `warpsmith check`")
    return session.Session.current.gpu


def normal(*shape: int, scale: float = 1.0, dtype: torch.dtype = BF16) -> Tensor:
    """On the host. A large tensor repeats its values, since drawing them would take longer than the kernel."""
    count = math.prod(shape)
    pool = (scale * torch.randn(min(count, _POOL))).to(dtype)
    return pool.repeat(-(-count // len(pool)))[:count].view(shape)


def weight(rows: int, columns: int) -> Tensor:
    return normal(rows, columns, scale=columns**-0.5)


def empty(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def zeros(*shape: int, dtype: torch.dtype = I32) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def ints(values: Any, dtype: torch.dtype = I32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def layer(values: Tensor, **more: Any) -> SimpleNamespace:
    """All that upstream's launchers read of a linear layer or a norm."""
    return SimpleNamespace(weight=values.cuda(), **more)


def cute(*tensors: Tensor, align: int = 16) -> list[Any]:
    return [upstream("cutedsl.common.host").to_cute(each, align) for each in tensors]


def stream() -> Any:
    return upstream("cutedsl.common.host").stream(DEVICE)


def launch(launcher: Any, *arguments: Any) -> None:
    """For the kernels that upstream compiles only deep inside a layer. Each kernel object is compiled once."""
    operands = [*(cute(each)[0] if isinstance(each, Tensor) else each for each in arguments), stream()]
    if launcher not in _compiled:
        _compiled[launcher] = cutlass.cute.compile(launcher, *operands)
    _compiled[launcher](*operands)


def linear(x: Tensor, weights: Tensor) -> Tensor:
    return x.float() @ weights.float().T


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain.float()


def situ(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.float(), up.float()
    return BETA * (gate / BETA).tanh() * gate.sigmoid() * LINEAR_BETA * (up / LINEAR_BETA).tanh()


def mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return linear(situ(*linear(x, gate_up).to(BF16).chunk(2, -1)).to(BF16), down)


def mxfp8(x: Tensor) -> Tensor:
    """Rounded to E4M3, with the smallest power of two for each 32 values that keeps them within 448."""
    blocks = x.float().unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-127).exp2()
    return ((blocks / scale).to(FP8).float() * scale).flatten(-2)


def from_mxfp8(values: Tensor, exponents: Tensor) -> Tensor:
    return values.cpu().view(FP8).float() * (exponents.cpu().float() - 127).exp2().repeat_interleave(32, -1)


def close(what: str, found: Tensor, expected: Tensor, tolerance: float = 0.01) -> None:
    """The error may be that share of the value, and as much again of the tensor's root mean square."""
    found, expected = found.cpu().float(), expected.cpu().float()
    assert found.shape == expected.shape, f"{what}: the shape is {list(found.shape)}, not {list(expected.shape)}"
    typical = expected.nan_to_num(0, 0, 0).square().mean().sqrt()
    near = (found - expected).abs() <= tolerance * (expected.abs().nan_to_num(posinf=0) + typical)
    if len(wrong := (~(near | (found == expected))).nonzero()):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {found.numel()} differ; {first} is {found[first]:g}, not {expected[first]:g}"
        )


def near(what: str, found: Tensor, expected: Tensor, share: float) -> None:
    """For results that have passed through FP8, where one rounding that flips moves a single value far."""
    close(what, found, expected, 6 * share)
    error, size = (found.cpu().float() - expected.float()).norm(), expected.float().norm()
    assert error <= share * size, f"{what} is off by {error / size:.1%} in all"


def equal(what: str, found: Tensor, expected: Tensor) -> None:
    close(what, found, expected, 0)


def is_armed(what: str, mailbox: Tensor, word: int = ARMED) -> None:
    assert (mailbox.cpu().view(I32) == word).all(), f"{what} was not armed again"


def case(name: str, *arguments: Any, reference: bool = True, **keywords: Any) -> Callable[[Any], Any]:
    """Registers a call of the function. Without `reference`, it asserts only invariants."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        _cases[name] = (lambda: function(*arguments, **keywords)), reference
        return function

    return register


@contextlib.contextmanager
def _watching(gpu: Any, findings: list[Any], programs: dict[int, Any]) -> Iterator[None]:
    """The command reports on a whole script, and we want each case's findings and kernels."""
    machine = importlib.import_module("warpsmith.emulator.machine").Machine
    report, queue = gpu._report, machine.launch

    def note_finding(finding: Any) -> None:
        findings.append(finding)
        report(finding)

    def note_launch(self: Any, queued: Any, *rest: Any) -> Any:
        programs[id(queued.program)] = queued.program
        return queue(self, queued, *rest)

    with mock.patch.object(gpu, "_report", note_finding), mock.patch.object(machine, "launch", note_launch):
        yield


def _run(name: str) -> dict[str, Any]:
    (function, has_reference), gpu = _cases[name], _virtual_gpu()
    findings, programs, start = list[Any](), dict[int, Any](), time.perf_counter()
    outcome, reason = "matched" if has_reference else "no reference", ""
    torch.manual_seed(0)
    with _watching(gpu, findings, programs):
        try:
            function()
            torch.cuda.synchronize()
        except Exception as error:
            traceback.print_exc()
            outcome, reason = "wrong" if type(error) is AssertionError else "did not run", str(error)[:300]
        with contextlib.suppress(RuntimeError):  # of a case that has failed already
            gpu.rank = 0
            torch.cuda.set_stream(torch.cuda.default_stream())
            gpu.set_ranks(1)
    lines: dict[str, set[int]] = {}
    for program in programs.values():
        for operation in program.operations:
            lines.setdefault(operation.file, set()).add(operation.line)
    distinct = importlib.import_module("warpsmith.emulator.findings").distinct
    return {
        "case": name,
        "outcome": outcome,
        "reason": reason,
        "seconds": round(time.perf_counter() - start, 1),
        "findings": [dataclasses.asdict(each) for each in distinct(findings)],
        "lines": {file: sorted(each) for file, each in lines.items()},
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(_cases)}")
    parser.add_argument("--results", type=Path, help="a file that gets a line of JSON for each case")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(_cases):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    failed = False
    for name in options.cases or _cases:
        result = _run(name)
        failed |= result["outcome"] not in ("matched", "no reference")
        print(f"{name}: {result['outcome']} in {result['seconds']} s. {result['reason']}".strip(), flush=True)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
    sys.exit(failed)
