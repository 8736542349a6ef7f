"""What a scene is played on: an emulated machine, compilers for both environments, and the numerical gate."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import torch

from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.compiler import Compiler, Limits, Request
from warpsmith.bundle.format import Bundle, Launch, Relocation
from warpsmith.contracts.numerics import compare
from warpsmith.contracts.spec import SENTINEL, Write
from warpsmith.emulator import tensor_map
from warpsmith.emulator.findings import Finding
from warpsmith.emulator.machine import Access, Machine
from warpsmith.evaluators.cache import Cache, code_version
from warpsmith.evaluators.workers import COMPILER_CODE
from warpsmith.files import cache_folder, digest, read_text
from warpsmith.hardware import GPUS, Gpu
from warpsmith.models.kimi_k3.model import MODEL
from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.targets import upstream as vllm
from warpsmith.targets.library import installation

GPU = GPUS["gb300"]
CONSTANT, INPUT = Access.READ_ONLY, Access.READ_ONLY | Access.PRODUCED
OUTPUT, STATE, SHARED = Access.UNWRITTEN | Access.PRODUCED, Access.PRODUCED, Access.READ_WRITE


@dataclass(frozen=True)
class Pointer:
    address: int
    dtype: torch.dtype

    def __add__(self, elements: int) -> "Pointer":
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype)


class Compilers:
    def __init__(self) -> None:
        python = vllm.vllm_python()
        self._ours, self._theirs = Compiler(installation(), Limits()), vllm.compiler(python, MODEL) if python else None
        self._version = code_version(*COMPILER_CODE), python and vllm.tools(python, MODEL)
        self._cache, self._loaded = Cache(cache_folder()), dict[str, Bundle]()

    def bundle(self, request: Request, upstream: bool) -> Bundle:
        compiler = self._theirs if upstream else self._ours
        assert compiler, f"set ${vllm.VARIABLE}, or run make test-vllm once"
        key = digest("scene", self._version, asdict(request))
        if key not in self._loaded:
            self._loaded[key] = Bundle.from_bytes(self._cache.get(key, lambda: compiler.compile(request).to_bytes()))
        return self._loaded[key]

    def close(self) -> None:
        for compiler in filter(None, (self._ours, self._theirs)):
            compiler.close()


@cache
def _successor() -> Bundle:
    """Stands for the next kernel, which takes its own PDL wait to mean that everything before it is complete."""
    code = """.version 9.0 .target sm_103a .address_size 64 .entry next(.param .u64 word) {
      .reg .b64 %a; .reg .b32 %r; griddepcontrol.wait; ld.param.u64 %a, [word]; ld.global.u32 %r, [%a]; }"""
    one = (1, 1, 1)
    return assemble(
        code, [Launch("next", one, one, one, 0, True, False, (bytes(8),), (Relocation(0, 0, 8, "word"),))], GPU.arch
    )


class Stage:
    """A scene calls `open`, places tensors, queues launches, calls `run`, then says what it expects."""

    def __init__(
        self,
        compilers: Compilers,
        *,
        schedule_seed: int = 0,
        budget: int = 1_000_000_000,
        change: Callable[[str, Bundle], Bundle] = lambda _, bundle: bundle,
    ) -> None:
        self._compilers, self._schedule_seed, self._change = compilers, schedule_seed, change
        self._budget = budget
        self.findings: list[Finding] = []
        self.problems: list[str] = []
        self.worst_error = self.seconds = 0.0
        self.bundles: dict[str, tuple[str, Bundle]] = {}
        """By their PTX, each with the name of its adapter or target."""
        self.scalars: dict[str, int] = {}
        self.open()

    def open(self, ranks: int = 1, gpu: Gpu = GPU) -> None:
        self.ranks = ranks
        self.machine = Machine(gpu, ranks, schedule_seed=self._schedule_seed, budget=self._budget)

    def place(self, name: str, tensor: torch.Tensor, access: Access = CONSTANT, home: int = -1) -> Pointer:
        """The kernel works on this very tensor."""
        assert tensor.is_contiguous()
        data = tensor.view(-1).view(torch.uint8).numpy()
        return Pointer(self.machine.add_buffer(name, data, access, home), tensor.dtype)

    def mailboxes(self, name: str, ranks: int, elements: int) -> tuple[list[Pointer], Pointer]:
        """A BF16 buffer on each rank, armed with the sentinel, and their multicast address."""
        tensors = [armed(elements) for _ in range(ranks)]
        own = [self.place(f"{name} of rank {rank}", tensor, SHARED, rank) for rank, tensor in enumerate(tensors)]
        return own, Pointer(self.machine.add_multicast(name, [p.address for p in own], 2 * elements), torch.bfloat16)

    def tensor_maps(self, *maps: Sequence[Any]) -> Pointer:
        encoded = bytearray().join(tensor_map.encode(pointer.address, *rest) for pointer, *rest in maps)
        return self.place("tensor maps", torch.frombuffer(encoded, dtype=torch.uint8))

    def launch(self, adapter: str, cfg: Mapping[str, Any], on: int = 0, /, **arguments: Pointer | int) -> None:
        pointers = {name: value for name, value in arguments.items() if isinstance(value, Pointer)}
        types = {name: str(pointer.dtype).removeprefix("torch.") for name, pointer in pointers.items()}
        source, scalars = (
            read_text(MODEL.folder / "upstream" / f"{adapter}.py"),
            {name: "int" for name in arguments if name not in pointers},
        )
        bundle = self.compile(adapter, Request(source, GPU.arch, types, scalars, {**cfg, "sms": GPU.sms}), True)
        self.scalars |= {name: value for name, value in arguments.items() if isinstance(value, int)}
        symbols = {name: value.address if isinstance(value, Pointer) else value for name, value in arguments.items()}
        self.machine.enqueue(bundle, symbols, on)

    def compile(self, name: str, request: Request, upstream: bool) -> Bundle:
        return self.admit(name, self._compilers.bundle(request, upstream))

    def admit(self, name: str, bundle: Bundle) -> Bundle:
        """Returns what is to run in its place."""
        self.bundles[bundle.ptx] = name, bundle
        return self._change(name, bundle)

    def run(self) -> None:
        for rank in range(self.ranks):
            self.machine.enqueue(
                _successor(), {"word": self.place("older data", torch.zeros(1), INPUT).address}, rank, False
            )
        start = time.perf_counter()
        self.findings = self.machine.run()
        self.seconds = time.perf_counter() - start

    def expect(self, name: str, actual: torch.Tensor, reference: Callable[[torch.dtype], torch.Tensor]) -> None:
        """By the evaluator's own gate. In float32, `reference` rounds where a faithful kernel does."""
        result = compare(actual, Write(name, reference(torch.float64)), Write(name, reference(torch.float32)))
        self.worst_error = max(self.worst_error, result.worst)
        self.problems += filter(None, [result.problem])


def normal(*shape: int, seed: object, scale: float = 1, mean: float = 0) -> torch.Tensor:
    rng = torch.Generator().manual_seed(int(digest(repr(seed), shape)[:15], 16))
    return (mean + scale * torch.randn(shape, generator=rng)).bfloat16()


def poisoned(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.full(shape, torch.nan).to(dtype)


def armed(*shape: int) -> torch.Tensor:
    return torch.full((*shape[:-1], shape[-1] // 2), SENTINEL, dtype=torch.int32).view(torch.bfloat16)


def rounded(x: torch.Tensor) -> torch.Tensor:
    """To BF16, in the faithful version alone."""
    return x if x.dtype == torch.float64 else x.bfloat16().to(x.dtype)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.to(x.dtype)
