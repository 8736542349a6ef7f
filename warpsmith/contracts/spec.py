"""The vocabulary of a contract, and loading one."""

import math
import random
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from warpsmith.contracts import captures
from warpsmith.errors import InputError, unknown
from warpsmith.files import digest, read_text

Role = Literal["constant", "input", "output", "state", "scratch", "mailbox"]
Tensors = Mapping[str, torch.Tensor]
Values = Mapping[str, torch.Tensor | Callable[[], torch.Tensor]]
"""What `generate` gives. A function is called only if its value is needed."""
SENTINEL = -0x80000000
MAX_CASE_BYTES = 32 << 30


@dataclass(frozen=True)
class Buffer:
    """One kernel argument in global memory. Only a constant may be touched before the PDL wait.

    An input gets new values in each epoch, and an output is poisoned. State carries over, and so does
    scratch, which starts as zeros and is never checked. A mailbox is memory that every rank can write to. Two
    take turns, call by call, and each must start and end with SENTINEL in every 32-bit word.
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
    def size_bytes(self) -> int:
        return (
            1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        ) * self.dtype.itemsize

    def copies(self, ranks: int) -> int:
        if self.role in ("constant", "input") and not self.sharded:
            return 1
        return 2 * ranks if self.role == "mailbox" else ranks

    def view(self, storage: torch.Tensor) -> torch.Tensor:
        """The tensor that this buffer's bytes hold."""
        return storage.view(self.dtype).as_strided(self.shape, self.strides)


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


class Contract:
    """A target's contract.py. Its functions are described in docs/targets.md."""

    def __init__(self, path: Path, source: str | None = None, files: Mapping[str, Path] | None = None) -> None:
        """A worker is given the `source` and the captured `files`, as the folder may change or be elsewhere."""
        self.path = path
        self.source = read_text(path) if source is None else source
        self.captures = dict(captures.files_in(path.parent) if files is None else files)
        name = f"warpsmith_contract_{digest(str(path), self.source)[:16]}"
        self._module = sys.modules[name] = types.ModuleType(name)  # torch.compile and dataclasses look it up there
        self._call(lambda: exec(compile(self.source, str(path), "exec"), self._module.__dict__))
        needed = ("cases", "hidden_case", "buffers", "generate", "reference", "moved_bytes")
        if missing := [name for name in needed if not callable(getattr(self._module, name, None))]:
            raise InputError(f"{path} must define {', '.join(missing)}")
        self.description = (self._module.__doc__ or "").strip()
        self.cases: Sequence[Case] = list(self._call(self._module.cases))
        if not all(isinstance(case, Case) and "rows" in case.dims for case in self.cases):
            raise InputError(f"{path}: cases() must give Case objects, each with `rows` among its dims")
        if len({case.name for case in self.cases}) != len(self.cases):
            raise InputError(f"{path}: two cases have the same name")
        if any(case.ranks < 2 and buffer.role == "mailbox" for case in self.cases for buffer in self.buffers(case)):
            raise InputError(f"{path}: a mailbox needs `ranks` of 2 or more among the case's dims")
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
        return self._call(self._module.hidden_case, rng, rows)

    def cases_for(self, dims: Mapping[str, int], seed: int) -> list[Case]:
        """The cases that verify one exported variant, the timed one first. Only a target with a vLLM seam has them."""
        if not hasattr(self._module, "cases_for"):
            raise InputError(f"{self.path} has no cases_for(), so it cannot be set against an export")
        return list(self._call(self._module.cases_for, dims, random.Random(f"{seed} {sorted(dims.items())}")))

    def parts(self, case: Case) -> Mapping[str, tuple[str, Mapping[str, int]]]:
        """For a chain of built-in targets: by step, the target and its dimensions."""
        return self._call(self._module.parts, case) if hasattr(self._module, "parts") else {}

    def buffers(self, case: Case) -> list[Buffer]:
        buffers = list(self._call(self._module.buffers, case))
        if not all(isinstance(buffer, Buffer) for buffer in buffers):
            raise InputError(f"{self.path}: buffers() must give Buffer objects")
        if (size := sum(each.size_bytes * each.copies(case.ranks) for each in buffers)) > MAX_CASE_BYTES:
            raise InputError(
                f"{self.path}: the buffers of case {case.name} take {size / 2**30:.0f} GB, "
                f"and the limit is {MAX_CASE_BYTES >> 30} GB"
            )
        return buffers

    def signature(self, case: Case) -> tuple[dict[str, str], list[str]]:
        """What a launcher may ask for: pointers with their element types, and scalars."""
        pointers = {}
        for buffer in self.buffers(case):
            pointers[buffer.name] = kind = str(buffer.dtype).removeprefix("torch.")
            if buffer.role == "mailbox":
                pointers |= {f"{buffer.name}_multicast": kind, f"{buffer.name}_peers": "int64"}
        return pointers, [*case.scalars, *["rank"] * (case.ranks > 1)]

    def generate(self, case: Case, rng: torch.Generator) -> Values:
        values = self._call(self._module.generate, case, rng)
        if not case.capture:
            return values
        if not (file := self.captures.get(case.capture)):
            where = self.path.parent / captures.FOLDER
            raise InputError(f"case {case.name}: {unknown('capture', case.capture, self.captures)} in {where}")
        buffers = {buffer.name: buffer for buffer in self.buffers(case)}
        return {**values, **captures.values(file, buffers, case.dims["rows"], rng)}

    def reference(self, case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
        return self._call(self._module.reference, case, tensors, dtype)

    def moved_bytes(self, case: Case) -> int:
        return int(self._call(self._module.moved_bytes, case))

    def torch_step(self, case: Case, tensors: Tensors) -> None:
        """The kernel's job in plain torch, in place: the baseline that torch.compile is given."""
        for write in self._module.reference(case, tensors, torch.float32):
            tensors[write.buffer][write.index] = write.value.to(tensors[write.buffer].dtype)

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
            ]
            line = lines[-1] if lines else getattr(error, "lineno", 1)
            raise InputError(f"{self.path}:{line}: {type(error).__name__}: {error}") from error
