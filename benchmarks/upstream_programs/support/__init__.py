"""What the drivers share. They run in vLLM's environment, under `warpsmith check`.

warpsmith check --python .venv-vllm/bin/python benchmarks/upstream_programs/DRIVER.py [CASE ...]
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import json
import logging
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import cutlass.cute
import torch
from torch import Tensor
from torch.distributed import _symmetric_memory

HIDDEN, LATENT, EXPERTS, TOP = 7168, 3584, 896, 16
BETA, LINEAR_BETA = 4.0, 25.0
BF16, F32, FP8, I32, I64 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int32, torch.int64
DEVICE = torch.device("cuda", 0)
ARMED = -(1 << 31)
"""What a mailbox's words hold until they are published."""

_K3 = "vllm.models.kimi_k3.nvidia"
# Their __init__ would import the whole engine.
_BARE = ("vllm", "vllm.models.kimi_k3", "vllm.models.common.ops", f"{_K3}.ops", "vllm.v1.worker.gpu.spec_decode")
# The kernels' modules import these, and their launchers use nothing of them.
_UNUSED = (
    "vllm.config",
    "vllm.distributed",
    "vllm.distributed.parallel_state",
    "vllm.logger",
    "vllm.platforms",
    "vllm.v1.worker.gpu.input_batch",
    "vllm.v1.worker.gpu.sample.batch_shard",
)
_POOL = 1_000_003  # a prime, so that no two rows of a large tensor are alike

Case = Callable[[], None]
_cases: dict[str, tuple[Case, bool]] = {}
_compiled: dict[Any, Any] = {}


def _virtual_gpu() -> Any:
    if not (session := sys.modules.get("warpsmith.emulator.check.session")):
        raise SystemExit("run this under `warpsmith check`")
    return session.Session.current.gpu


def stand_in(name: str, **attributes: Any) -> None:
    """Takes the place of a module of vLLM's that needs a real GPU or a running engine."""
    sys.modules[name] = mock.MagicMock(name=name, __path__=[], __spec__=None, **attributes)


def _prepare_imports() -> None:
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    for name in _BARE:
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(Path(spec.origin).parents[1].joinpath(*name.split(".")))]
    for name in _UNUSED:
        stand_in(name)
    stand_in("vllm.v1.attention.backends.utils", NULL_BLOCK_ID=0)
    triton = importlib.import_module("triton")
    stand_in("vllm.triton_utils", triton=triton, tl=triton.language, HAS_TRITON=True)


def upstream(module: str) -> Any:
    """A module of the specialized decode; with a leading dot, one beside it."""
    return importlib.import_module(_K3 + (module if module.startswith(".") else f".specialized_decode.{module}"))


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


class Ranks:
    """Several GPUs with symmetric memory. In `for rank in ranks`, the body's work goes to that rank's GPU.

    The body must not wait for a kernel that needs a later rank, so it may launch and allocate, and little else.
    """

    def __init__(self, count: int) -> None:
        self.count, self._gpu = count, _virtual_gpu()
        self._gpu.set_ranks(count)
        self._streams = [torch.cuda.Stream() for _ in range(count)]
        self._buffers: list[list[Tensor]] = []
        self._taken = [0] * count
        self._multicast: dict[int, int] = {}
        for name, function in (("empty", self._empty), ("rendezvous", self._rendezvous)):
            setattr(_symmetric_memory, name, function)
        for name in ("barrier", "all_reduce"):
            setattr(torch.distributed, name, lambda *_, **__: None)

    def __iter__(self) -> Iterator[int]:
        torch.cuda.synchronize()
        for rank, own in enumerate(self._streams):
            self._gpu.rank = rank
            with torch.cuda.stream(own):
                yield rank
        self._gpu.rank = 0
        torch.cuda.synchronize()

    def _empty(self, *shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
        """The first rank to ask allocates for all."""
        rank = self._gpu.rank
        if (index := self._taken[rank]) == len(self._buffers):
            self._buffers.append([torch.empty(*shape, dtype=dtype, device=device) for _ in range(self.count)])
        self._taken[rank] += 1
        return self._buffers[index][rank]

    def _rendezvous(self, tensor: Tensor, group: Any) -> SimpleNamespace:
        index = next(i for i, each in enumerate(self._buffers) if each[self._gpu.rank] is tensor)
        peers = self._buffers[index]
        if index not in self._multicast:
            self._multicast[index] = self._gpu.multicast(peers)
        return SimpleNamespace(multicast_ptr=self._multicast[index], buffer_ptrs=[each.data_ptr() for each in peers])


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


_prepare_imports()
