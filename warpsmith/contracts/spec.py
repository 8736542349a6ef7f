"""The vocabulary of a contract, and loading one."""

import math
import random
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from warpsmith.contracts import captures
from warpsmith.contracts.domain import Domain, Pool, Range
from warpsmith.errors import InputError, unknown
from warpsmith.files import digest, read_text

Role = Literal["constant", "input", "output", "state", "settled_input", "settled_state", "scratch", "mailbox"]
Tensors = Mapping[str, torch.Tensor]
Values = Mapping[str, torch.Tensor | Callable[[], torch.Tensor]]
"""What `generate` gives. A function is called only if its value is needed."""
SENTINEL = -0x80000000
MAX_CASE_BYTES = 32 << 30
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Buffer:
    """One kernel argument in global memory. Before the PDL wait, only a constant or a settled one may be read.

    An input gets new values in each epoch, and an output is poisoned. State carries over, and so does
    scratch, which starts as zeros and is never checked. A mailbox is memory that every rank can write to. Two
    take turns, call by call, and each must start and end with SENTINEL in every 32-bit word. A settled input or
    state was last written several launches ago, so that no launch that still runs can be writing it.
    """

    name: str
    role: Role
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    """In elements. Contiguous if left out."""
    sharded: bool = False
    """Each rank has values of its own, and its tensors in the contract have the rank as a first dimension."""

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise ValueError(unknown("role", self.role, get_args(Role)))
        if not self.strides:
            object.__setattr__(self, "strides", tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))))

    @property
    def kind(self) -> str:
        """Its role, settled or not."""
        return self.role.removeprefix("settled_")

    @property
    def is_given(self) -> bool:
        """`generate` gives its values."""
        return self.kind in ("constant", "input", "state")

    @property
    def is_judged(self) -> bool:
        """Against the reference. The others belong to the kernel, and last from call to call."""
        return self.role not in ("scratch", "mailbox")

    @property
    def size_bytes(self) -> int:
        return (
            1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        ) * self.dtype.itemsize

    def copies(self, ranks: int) -> int:
        if self.kind in ("constant", "input") and not self.sharded:
            return 1
        return 2 * ranks if self.role == "mailbox" else ranks

    def view(self, storage: torch.Tensor) -> torch.Tensor:
        """The tensor that this buffer's bytes hold."""
        return storage.view(self.dtype).as_strided(self.shape, self.strides)

    def by_rank(self, elements: torch.Tensor) -> torch.Tensor:
        """From the flat elements of all its copies, with the copy as a first dimension."""
        pitch = self.size_bytes // self.dtype.itemsize
        return elements.as_strided((len(elements) // pitch, *self.shape), (pitch, *self.strides))

    def bits(self, copies: torch.Tensor) -> torch.Tensor:
        """Likewise from their bytes, as integers."""
        return self.by_rank(copies.view(BITS[self.dtype.itemsize]))

    def tensor(self, copies: torch.Tensor) -> torch.Tensor:
        """As the contract sees it, from the bytes of all its copies."""
        tensors = self.by_rank(copies.view(self.dtype))
        return tensors if self.sharded else tensors[0]


@dataclass(frozen=True)
class Case:
    name: str
    dims: Mapping[str, int]
    """Compile-time constants. `rows` chooses the tuned configuration, and `ranks` is the number of GPUs."""
    scalars: Mapping[str, int] = field(default_factory=dict)
    """Run-time values, such as the strides that a deployment decides."""
    family: str = "normal"
    """Which kind of values the contract generates."""
    epochs: int = 1
    quick: bool = False
    timed: bool = False
    hidden: bool = False
    capture: str = ""
    """The tensors of captures/NAME.safetensors take the place of the generated values of their names."""
    moves: Sequence[str] = ()
    """Set by the evaluator: its calls are drawn from the domain, each where that move says. See draws.py."""
    drawn: Mapping[str, torch.Tensor] = field(default_factory=dict, compare=False)
    """Set for one such call: the values of the domain's ranges, which `buffers` and `generate` can build on."""
    seed: int | None = None
    """Set for a counterexample: it repeats the values and schedules that this gave."""

    def seed_from(self, verdict_seed: int) -> int:
        """Its lowest bit is set if the first call's blocks run in order, as they do to be timed."""
        return int(digest(verdict_seed, self.name)[:15], 16) * 2 + self.timed if self.seed is None else self.seed

    @property
    def ranks(self) -> int:
        return self.dims.get("ranks", 1)


@dataclass(frozen=True)
class Write:
    """`buffer[index] = value`. Whatever no write covers must keep its bytes."""

    buffer: str
    value: torch.Tensor
    index: Any = ...
    group_dims: int = 1
    """The last this many dimensions form a row or head, which shares one error bound."""
    mask: torch.Tensor | None = None
    """Over the leading dimensions of `value` and of a tensor `index`: False where nothing is written."""
    sensitivity: torch.Tensor | None = None
    """Of the float64 version, in the shape of `value`: the usual effect of one allowed error that moves a whole row or
    head. The faithful version has a single draw of that error, which may be near zero by luck."""


class Contract:
    """A target's contract.py. Its functions are described in docs/targets.md."""

    def __init__(self, path: Path, source: str | None = None, files: Mapping[str, Path] | None = None) -> None:
        """A worker is given the `source` and the captured `files`, as the folder may change or be elsewhere."""
        self.path = path
        self.source = read_text(path) if source is None else source
        self.captures = dict(captures.files_in(path.parent) if files is None else files)
        name = f"warpsmith_contract_{digest(str(path), self.source)[:16]}"
        self._module = sys.modules[name] = types.ModuleType(name)  # torch.compile and dataclasses look it up there
        self.call(lambda: exec(compile(self.source, str(path), "exec"), self._module.__dict__))
        needed = ("cases", "hidden_case", "buffers", "generate", "reference", "moved_bytes")
        if missing := [name for name in needed if not callable(getattr(self._module, name, None))]:
            raise InputError(f"{path} must define {', '.join(missing)}")
        self.description = (self._module.__doc__ or "").strip()
        self.cases: Sequence[Case] = list(self.call(self._module.cases))
        if not all(isinstance(case, Case) and "rows" in case.dims for case in self.cases):
            raise InputError(f"{path}: cases() must give Case objects, each with `rows` among its dims")
        if len({case.name for case in self.cases}) != len(self.cases):
            raise InputError(f"{path}: two cases have the same name")
        if any(case.ranks < 2 and buffer.role == "mailbox" for case in self.cases for buffer in self.buffers(case)):
            raise InputError(f"{path}: a mailbox needs `ranks` of 2 or more among the case's dims")
        for case in self.cases:
            self.require_fit(case, self.buffers(case))
            self.domain(case)
        if not any(case.quick and case.timed for case in self.cases):
            raise InputError(f"{path}: at least one case must be both quick and timed")

    def __reduce__(self) -> tuple[Any, ...]:
        return Contract, (self.path, self.source, self.captures)

    @cached_property
    def capture_hashes(self) -> dict[str, str]:
        return captures.hashes(self.captures)

    @cached_property
    def content(self) -> str:
        """The hash of all that it is made of."""
        return digest(self.source, self.capture_hashes)

    def hidden_case(self, rng: random.Random, rows: range) -> Case:
        return self.call(self._module.hidden_case, rng, rows)

    def cases_for(self, dims: Mapping[str, int], seed: int) -> list[Case]:
        """The cases that verify one exported variant, the timed one first. Only a target with a vLLM seam has them."""
        if not hasattr(self._module, "cases_for"):
            raise InputError(f"{self.path} has no cases_for(), so it cannot be set against an export")
        return list(self.call(self._module.cases_for, dims, random.Random(f"{seed} {sorted(dims.items())}")))

    def parts(self, case: Case) -> Mapping[str, tuple[str, Mapping[str, int]]]:
        """For a chain of built-in targets: by step, the target and its dimensions."""
        return self.call(self._module.parts, case) if hasattr(self._module, "parts") else {}

    def buffers(self, case: Case) -> list[Buffer]:
        buffers = list(self.call(self._module.buffers, case))
        if not all(isinstance(buffer, Buffer) for buffer in buffers):
            raise InputError(f"{self.path}: buffers() must give Buffer objects")
        return buffers

    def require_fit(self, case: Case, buffers: Iterable[Buffer]) -> None:
        if (size := sum(each.size_bytes * each.copies(case.ranks) for each in buffers)) > MAX_CASE_BYTES:
            raise InputError(
                f"{self.path}: the buffers of case {case.name} take {size / 2**30:.0f} GB, "
                f"and the limit is {MAX_CASE_BYTES >> 30} GB"
            )

    @property
    def has_domain(self) -> bool:
        return hasattr(self._module, "domain")

    def domain(self, case: Case) -> Domain:
        """An empty one if it declares none."""
        if not self.has_domain:
            return Domain()
        domain = self.call(self._module.domain, case)
        if not isinstance(domain, Domain):
            raise InputError(f"{self.path}: domain() must give a Domain")
        if problem := next(iter(self.call(_misfits, domain, case, self.buffers(case))), None):
            raise InputError(f"{self.path}: in the domain of case {case.name}: {problem}")
        return domain

    def signature(self, case: Case) -> tuple[dict[str, str], list[str]]:
        """What a launcher may ask for: pointers with their element types, and scalars."""
        pointers = {}
        for buffer in self.buffers(case):
            pointers[buffer.name] = kind = str(buffer.dtype).removeprefix("torch.")
            if buffer.role == "mailbox":
                pointers |= {f"{buffer.name}_multicast": kind, f"{buffer.name}_peers": "int64"}
        return pointers, [*case.scalars, *["rank"] * (case.ranks > 1)]

    def generate(self, case: Case, rng: torch.Generator) -> Values:
        values = self.call(self._module.generate, case, rng)
        if not case.capture:
            return values
        if not (file := self.captures.get(case.capture)):
            where = self.path.parent / captures.FOLDER
            raise InputError(f"case {case.name}: {unknown('capture', case.capture, self.captures)} in {where}")
        buffers = {buffer.name: buffer for buffer in self.buffers(case)}
        return {**values, **captures.values(file, buffers, case.dims["rows"], rng)}

    def reference(self, case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
        return self.call(self._module.reference, case, tensors, dtype)

    def moved_bytes(self, case: Case) -> int:
        return int(self.call(self._module.moved_bytes, case))

    def torch_step(self, case: Case, tensors: Tensors) -> None:
        """The kernel's job in plain torch, in place: the baseline that torch.compile is given."""
        for write in self._module.reference(case, tensors, torch.float32):
            tensors[write.buffer][write.index] = write.value.to(tensors[write.buffer].dtype)

    def call(self, function: Any, *arguments: Any) -> Any:
        """Of the contract's code. Its errors are its author's, and name their line."""
        try:
            return function(*arguments)
        except (MemoryError, InputError):
            raise
        except Exception as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
            ]
            line = lines[-1] if lines else getattr(error, "lineno", 1)
            raise InputError(f"{self.path}:{line}: {type(error).__name__}: {error}") from error


def _misfits(domain: Domain, case: Case, buffers: Sequence[Buffer]) -> list[str]:
    named = {each.name: each for each in buffers if each.is_judged}
    if not all(isinstance(each, Range) for each in domain.ranges.values()):
        return ["ranges must hold Range objects"]
    if not all(isinstance(each, Pool) and each.buffers for each in domain.pools):
        return ["pools must hold Pool objects, each with its buffers"]
    if any(isinstance(each, str) for each in (domain.padded, domain.kept, *(pool.buffers for pool in domain.pools))):
        return ["padded, kept and a pool's buffers are lists of names"]
    ranged = [name for name, within in domain.ranges.items() if within.shape is None and name not in case.scalars]
    pooled = [name for pool in domain.pools for name in (*pool.buffers, *pool.indices)]
    if strangers := [name for name in (*ranged, *pooled, *domain.padded, *domain.kept) if name not in named]:
        return [unknown("buffer or scalar", strangers[0], [*named, *case.scalars])]
    found = [
        f"{name} is padded, so its first dimension must be the {case.dims['rows']} rows"
        for name in domain.padded
        if named[name].shape[:1] != (case.dims["rows"],)
    ]
    for name in ranged:
        within, buffer = domain.ranges[name], named[name]
        if within.distinct and (within.high - within.low) // within.step + 1 < buffer.shape[-1]:
            found.append(f"{name} has too few values for {buffer.shape[-1]} distinct ones")
        limits = (torch.finfo if buffer.dtype.is_floating_point else torch.iinfo)(buffer.dtype)
        if not limits.min <= within.low <= within.high <= limits.max:
            found.append(f"{name} is {buffer.dtype}, which cannot hold {within}")
    for pool in domain.pools:
        if len({named[name].shape[:1] for name in pool.buffers}) > 1:
            found.append(f"{' and '.join(pool.buffers)} share a pool, so their first dimensions must be equal")
        for name in pool.indices:
            if name in ranged or named[name].dtype not in (torch.int32, torch.int64) or named[name].kind == "state":
                found.append(f"{name} points into a pool, so it must be an input of int32 or int64, with no range")
    return found
