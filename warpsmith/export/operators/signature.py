"""Turns what a contract was checked on into what an operator accepts: its variants, and its arguments."""

import itertools
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from warpsmith.buckets import bucket_of, within_bucket
from warpsmith.bundle.format import Extent, Layout
from warpsmith.contracts import search
from warpsmith.contracts.calls import drawn_call
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.domain import Range
from warpsmith.contracts.inference import infer
from warpsmith.contracts.layouts import layouts
from warpsmith.contracts.spec import Buffer, Case
from warpsmith.contracts.values import Uniform
from warpsmith.errors import InputError
from warpsmith.export.operators.calling import READ_EARLY, SETTLED
from warpsmith.export.operators.matching import Memory, Variant, value_of

_TYPES = {int: "SymInt", float: "float", bool: "bool"}


def variant_cases(contract: Contract, rows: Sequence[int]) -> list[Case]:
    """One for each binary, and for each value of a scalar that has no range. `rows` adds compile-time row counts."""
    served, cases = search.served_rows(contract), list(contract.cases)
    if rows and (contract.operator or cases[0].axis in cases[0].scalars):
        raise InputError(f"--rows is for a compile-time row count. The sizes of {contract.path} are its axes' ranges")
    if contract.operator:
        cases = contract.operator.variants(served)
    elif cases[0].axis in contract.declared_ranges(cases[0]):
        cases += [replace(case, scalars={**case.scalars, case.axis: each[-1]}) for each in served for case in cases]
    elif rows:
        cases += [contract.with_rows(case, count) for count in rows for case in cases if case.timed]
    found: dict[str, Case] = {}
    for case in cases:
        ranged = {*contract.declared_ranges(case), *_inferred_ranges(contract, case)}
        loose = {name: value for name, value in case.scalars.items() if name not in ranged}
        found.setdefault(
            str((case.dims, bucket_of(case.rows), loose)), replace(case, name=f"variant{len(found)}", timed=False)
        )
    return sorted(found.values(), key=lambda case: case.rows)


def _inferred_ranges(contract: Contract, case: Case) -> dict[str, Range]:
    return {} if contract.declared_ranges(case).keys() >= case.scalars.keys() else infer(contract, case).ranges


def _ranges(contract: Contract, case: Case) -> dict[str, list[Any]]:
    """Of a range that depends on other scalars, the part that holds at both ends of each."""
    declared = contract.declared_ranges(case)
    known, found = {**_inferred_ranges(contract, case), **declared}, dict[str, list[Any]]()
    ends = [(name, type(case.scalars[name])(end)) for name, each in declared.items() for end in (each.low, each.high)]
    elsewhere = [
        contract.declared_ranges(replace(case, scalars={**case.scalars, name: end})) for name, end in ends if end
    ]
    for name, value in case.scalars.items():
        within = known.get(name, Range(value, value))
        low, high = (
            pick(getattr(each.get(name, within), end) for each in (known, *elsewhere))
            for pick, end in ((max, "low"), (min, "high"))
        )
        if name == case.axis:
            counts = within_bucket(range(int(low), int(high) + 1, within.step), bucket_of(case.rows))
            low, high = counts[0], counts[-1]
        if low > high:
            raise InputError(f"{contract.path}: an operator cannot check {name}, whose range depends on other scalars")
        found[name] = [low, high, within.step * (type(value) is int), *within.empty]
    return found | ({"rank": [0, case.ranks - 1, 1]} if case.ranks > 1 else {})


def _memory(contract: Contract, buffer: Buffer, layout: Layout | None, is_cache: bool) -> Memory:
    dtype = str(buffer.dtype).removeprefix("torch.")
    if contract.operator and (own := contract.operator.tensors.get(buffer.name)):
        shape = [layout[0][0], *own.shape[1:]] if is_cache and layout else own.shape
        return Memory("uniforms" if own.values == Uniform() else buffer.role, dtype, list(shape), None, is_cache)  # type: ignore[arg-type]
    if not layout:
        raise InputError(
            f"{contract.path}: an operator cannot check {buffer.name}, whose shape or strides are no product of scalars"
        )
    shape, strides = ([each if isinstance(each, int) else str(each) for each in part] for part in layout)
    return Memory(buffer.role, dtype, shape, strides, is_cache)


def _require_true(contract: Contract, case: Case, memories: Mapping[str, Memory]) -> None:
    """A shape may also follow from drawn values, which an operator cannot see."""
    if contract.operator or not contract.domain(case).ranges.keys() - case.scalars.keys():
        return
    drawn = drawn_call(contract, case, infer(contract, case), "mixed", random.Random(0)).case
    for buffer in contract.buffers(drawn):
        (shape, strides), skip = memories[buffer.name].layout(drawn.scalars), memories[buffer.name].is_cache
        if (shape[skip:], strides) != (list(buffer.shape[skip:]), list(buffer.strides)):
            raise InputError(
                f"{contract.path}: an operator cannot check {buffer.name}, whose shape depends on a tensor's values"
            )


def describe(contract: Contract, case: Case) -> Variant:
    """Without its bundle."""
    known, buffers, ranges = layouts(contract, case), contract.buffers(case), _ranges(contract, case)
    cached = {name for pool in contract.domain(case).pools for name in pool.buffers}
    memories = {each.name: _memory(contract, each, known.get(each.name), each.name in cached) for each in buffers}
    _require_true(contract, case, memories)
    for name in [each.name for each in buffers if each.role == "mailbox"]:
        memories[f"{name}_peers"], ranges[f"{name}_multicast"] = (
            Memory("input", "int64", [case.ranks]),
            [16, 1 << 62, 16],
        )
    readers: dict[str, list[Any]] = {}
    given = [
        each.name for each in buffers if each.is_given and each.name in known and memories[each.name].role != "uniforms"
    ]
    for (part, kind), name in itertools.product(enumerate(("shape", "strides")), given):
        for index, each in enumerate(known[name][part]):
            if isinstance(each, Extent) and len(each.scalars) == 1:
                readers.setdefault(each.scalars[0], [name, kind, index, each.factor, each.offset])
    operator = contract.operator
    derived = (
        {n: axis for n, axis in operator.axes.items() if isinstance(axis, str) and n not in case.dims}
        if operator
        else {}
    )
    return Variant(
        dict(case.dims), memories, ranges, readers, derived, list(operator.constraints) if operator else [], "", False
    )


def arguments(contract: Contract, variants: Sequence[Variant]) -> dict[str, str]:
    """Tensors, then the scalars that no tensor shows, then the dimensions that only the caller can tell apart."""

    def optional(name: str, names_of: Sequence[Collection[str]]) -> str:
        return "?" * any(name not in each for each in names_of)

    found = {}
    for name, memory in {name: each for variant in variants for name, each in variant.buffers.items()}.items():
        if memory.role not in ("output", "scratch"):
            absent = "?" if memory.role == "uniforms" else optional(name, [each.buffers for each in variants])
            found[name] = "Tensor" + "!" * memory.role.endswith(("state", "mailbox")) + absent
    kinds = {name: type(value) for case in contract.cases for name, value in case.scalars.items()}
    taken = [each.ranges.keys() - each.readers.keys() for each in variants]
    for name in dict.fromkeys(
        name for variant, own in zip(variants, taken, strict=True) for name in variant.ranges if name in own
    ):
        found[name] = _TYPES[kinds.get(name, int)] + optional(name, taken)
    if contract.operator:
        found = {name: found[name] for name in (*contract.operator.inputs, *found) if name in found}
    for name in dict.fromkeys(name for each in variants for name in each.dims):
        if not _is_implied(name, variants):
            found[name] = "int" + optional(name, [each.dims for each in variants])
    early = any(memory.role in READ_EARLY for each in variants for memory in each.buffers.values())
    return found | ({SETTLED: "bool"} if early else {})


def _is_implied(dim: str, variants: Sequence[Variant]) -> bool:
    """Whether it never changes, or the tensors and scalars of a call show it."""
    values, (prefix, _, subject) = [each.dims.get(dim) for each in variants], dim.partition("_")
    if len(set(values)) == 1 or (prefix == "max" and all(subject in each.ranges for each in variants)):
        return True
    if prefix == "has" and values == [int(subject in each.buffers) for each in variants]:
        return True

    def ratios(variant: Variant, value: int | None) -> set[tuple[str, int, Fraction]]:
        given = ((name, each) for name, each in variant.buffers.items() if each.role not in ("output", "scratch"))
        sizes = ((name, index, size) for name, each in given for index, size in enumerate(each.shape) if value)
        known = {**variant.dims}
        steady = ((name, index, size) for name, index, size in sizes if isinstance(size, int) or size in known)
        return {(name, index, Fraction(value_of(size, known), value or 1)) for name, index, size in steady}

    return bool(set.intersection(*map(ratios, variants, values)))
