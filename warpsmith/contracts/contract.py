"""Loads a target's contract.py, and checks what its functions give."""

import random
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from warpsmith.contracts import captures
from warpsmith.contracts.domain import Domain, Pool, Range
from warpsmith.contracts.operator import Operator
from warpsmith.contracts.spec import Buffer, Case, Tensors, Values, Write
from warpsmith.errors import InputError, unknown
from warpsmith.files import digest, read_text
from warpsmith.sources import Sources, run_module

MAX_CASE_BYTES = 32 << 30


class Contract:
    """A target's contract.py. Its functions are described in docs/targets.md."""

    def __init__(
        self,
        path: Path,
        source: str | None = None,
        files: Mapping[str, Path] | None = None,
        modules: Sources | None = None,
    ) -> None:
        """A worker is given the `source` and the captured `files`, as the folder may change or be elsewhere.

        `modules` are those of a model that it imports. It gets these texts, whatever is installed.
        """
        self.path, self.modules = path, dict(modules or {})
        self.source = read_text(path) if source is None else source
        self.captures = dict(captures.files_in(path.parent) if files is None else files)
        name = f"warpsmith_contract_{digest(str(path), self.source, self.modules)[:16]}"
        module = self.call(run_module, name, self.source, str(path), self.modules)
        self.operator = found if isinstance(found := getattr(module, "OPERATOR", None), Operator) else None
        self._module: Any = self.operator or module
        needed = ("cases", "hidden_case", "buffers", "generate", "reference", "moved_bytes")
        if missing := [name for name in needed if not callable(getattr(self._module, name, None))]:
            raise InputError(f"{path} must define OPERATOR, or {', '.join(missing)}")
        self.description = (module.__doc__ or "").strip()
        self.cases: Sequence[Case] = list(self.call(self._module.cases))
        if not all(isinstance(case, Case) and case.axis in {*case.dims, *case.scalars} for case in self.cases):
            raise InputError(f"{path}: cases() must give Case objects, each with `rows` among its dims or scalars")
        kinds = {(name, type(value)) for case in self.cases for name, value in case.scalars.items()}
        if odd := [name for name, kind in kinds if kind not in (int, float, bool) or dict(kinds)[name] is not kind]:
            raise InputError(f"{path}: the scalar {odd[0]} must be of one type in all cases: int, float or bool")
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
        return Contract, (self.path, self.source, self.captures, self.modules)

    @cached_property
    def capture_hashes(self) -> dict[str, str]:
        return captures.hashes(self.captures)

    @cached_property
    def content(self) -> str:
        """The hash of all that it is made of."""
        return digest(self.source, self.capture_hashes, self.modules)

    def hidden_case(self, rng: random.Random, rows: range) -> Case:
        return self.call(self._module.hidden_case, rng, rows)

    def cases_for(self, dims: Mapping[str, int], seed: int) -> list[Case]:
        """The cases that verify one exported variant, the timed one first. Only a target with a vLLM seam has them."""
        if not hasattr(self._module, "cases_for"):
            raise InputError(f"{self.path} has no cases_for(), so it cannot be set against an export")
        return list(self.call(self._module.cases_for, dims, random.Random(f"{seed} {sorted(dims.items())}")))

    def with_rows(self, case: Case, rows: int) -> Case:
        """Of a compile-time row count."""
        dims = {**case.dims, case.axis: rows}
        return self.cases_for(dims, 0)[0] if hasattr(self._module, "cases_for") else replace(case, dims=dims)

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

    def declared_ranges(self, case: Case) -> dict[str, Range]:
        """Of its run-time scalars, before an operator's constraints narrow them."""
        ranges = self.operator.scalar_ranges if self.operator else self.domain(case).ranges
        return {name: within for name, within in ranges.items() if name in case.scalars}

    def signature(self, case: Case) -> tuple[dict[str, str], dict[str, str]]:
        """What a launcher may ask for: pointers with their element types, and scalars with their types."""
        pointers, scalars = {}, {name: type(value).__name__ for name, value in case.scalars.items()}
        for buffer in self.buffers(case):
            pointers[buffer.name] = kind = str(buffer.dtype).removeprefix("torch.")
            if buffer.role == "mailbox":
                pointers |= {f"{buffer.name}_multicast": kind, f"{buffer.name}_peers": "int64"}
        return pointers, scalars | ({"rank": "int"} if case.ranks > 1 else {})

    def generate(self, case: Case, rng: torch.Generator) -> Values:
        values = self.call(self._module.generate, case, rng)
        if not case.capture or (self.operator and not self.operator.uses_capture(case)):
            return values
        if not (file := self.captures.get(case.capture)):
            where = self.path.parent / captures.FOLDER
            raise InputError(f"case {case.name}: {unknown('capture', case.capture, self.captures)} in {where}")
        buffers = {buffer.name: buffer for buffer in self.buffers(case)}
        if self.operator:  # its tensors belong together, so no rows are picked from them
            return {**values, **captures.values(file, buffers, None, rng, set(self.operator.optional) - buffers.keys())}
        return {**values, **captures.values(file, buffers, case.rows, rng)}

    def reference(self, case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
        return self.call(self._module.reference, case, tensors, dtype)

    def references(self, case: Case, tensors: Tensors) -> list[tuple[Write, Write]]:
        """Each write in float64, with the same in the kernel's precision."""
        if self.operator:
            return list(self.call(self.operator.references, case, tensors))
        return list(zip(*(self.reference(case, tensors, each) for each in (torch.float64, torch.float32)), strict=True))

    def moved_bytes(self, case: Case) -> int:
        return int(self.call(self._module.moved_bytes, case))

    def moved_bytes_after(self, case: Case, tensors: Tensors) -> int:
        """For a call whose traffic depends on what it computes. `tensors` are its outputs."""
        known = hasattr(self._module, "moved_bytes_after")
        return int(self.call(self._module.moved_bytes_after, case, tensors)) if known else self.moved_bytes(case)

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
        f"{name} is padded, so its first dimension must be the {case.rows} rows"
        for name in domain.padded
        if named[name].shape[:1] != (case.rows,)
    ]
    rows = domain.ranges.get(case.axis)
    if rows and case.axis in case.scalars and not (rows.low >= 1 and case.rows in rows.values):
        found.append(f"{case.axis} is {case.rows}; its range must begin at 1 or above and hold that, and it is {rows}")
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
