"""Runs a draft's reference, to learn what it returns and changes, and to see that the gates can use it."""

import contextlib
import inspect
import itertools
import random
import resource
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from warpsmith.contracts import search
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.precision import GivenUniforms
from warpsmith.contracts.spec import Case, Tensors
from warpsmith.contracts.values import value_of
from warpsmith.contracts.workload import Workload, vet
from warpsmith.errors import InputError
from warpsmith.targets.importing.draft import Draft
from warpsmith.targets.target import CONTRACT

HEAVY_BYTES = 256 << 20
"""A reference whose smallest call moves more is run only on that one."""


@dataclass(frozen=True)
class Sample:
    axes: Mapping[str, int]
    result: Any
    changed: set[str]
    """The inputs that it wrote to."""
    uniforms: int
    """How many random numbers it drew."""


def load(draft: Draft) -> Contract:
    return Contract(Path(CONTRACT), draft.source(), draft.captures)


def is_heavy(contract: Contract) -> bool:
    return contract.moved_bytes(contract.cases[0]) > HEAVY_BYTES


def _small_cases(contract: Contract, count: int) -> list[Case]:
    """The first of them is listed, and the others are drawn."""
    if is_heavy(contract):
        return [contract.cases[0]]
    served = search.served_rows(contract)[:3]
    hidden = (contract.hidden_case(random.Random(seed), served[-1 - seed % len(served)]) for seed in range(count - 1))
    return [contract.cases[0], *(replace(case, moves=("mixed",), name=f"{case.name}, drawn") for case in hidden)]


def samples(contract: Contract, count: int) -> Iterator[Sample]:
    """With every optional input present."""
    for seed, case in enumerate(_small_cases(contract, count)):
        dims = {name: 1 if name.startswith("has_") else value for name, value in case.dims.items()}
        [call] = Workload(contract, replace(case, dims=dims), seed).begin_calls(1)
        with call.as_the_reference_sees_it() as tensors:
            sample = _sample(contract, call.case, tensors)
        yield sample


def _sample(contract: Contract, case: Case, tensors: Tensors) -> Sample:
    operator = contract.operator
    assert operator
    known, drawing = operator.plain_call(case, tensors).arguments, GivenUniforms(torch.zeros(1))
    named = {name: known[name] for name in inspect.signature(operator.function).parameters if name in known}
    versions = {name: each._version for name, each in tensors.items()}
    with torch.no_grad(), drawing:
        result = contract.call(lambda: operator.function(**named))
    changed = {name for name, each in tensors.items() if each._version != versions[name]}
    return Sample({name: known[name] for name in operator.axes}, result, changed, drawing.used)


@contextlib.contextmanager
def within_free_memory() -> Iterator[None]:
    """A reference that needs more then raises an error, where the system would kill the process."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = psutil.Process().memory_info().data + psutil.virtual_memory().available
    resource.setrlimit(resource.RLIMIT_DATA, (most if before[0] < 0 else min(most, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def fitted(sizes: Sequence[int], found: Sequence[Sample], axes: Sequence[str], what: str) -> int | str:
    """The simplest expression over `axes` that has these values in those samples."""
    if len(set(sizes)) == 1:
        return sizes[0]
    first, size = found[0].axes, sizes[0]
    products = [*axes, *(f"{a} * {b}" for a, b in itertools.combinations_with_replacement(axes, 2))]
    candidates = [*products, *(f"{each} * {size // max(1, value_of(each, first))}" for each in products)]
    candidates += [f"{axis} {size - first[axis]:+}".replace("+", "+ ").replace("-", "- ") for axis in axes]
    candidates += [f"({axis} + {2**n - 1}) // {2**n}" for n in range(1, 11) for axis in axes]
    candidates += [f"{axis} // {2**n}" for n in range(1, 11) for axis in axes]
    for candidate in candidates:
        if [value_of(candidate, each.axes) for each in found] == list(sizes):
            return candidate
    raise InputError(f"{what} does not follow from the axes: in {len(sizes)} calls it was {', '.join(map(str, sizes))}")


def rehearse(contract: Contract) -> None:
    """With the reference in the kernel's place: it must pass, and a kernel that does nothing must not."""
    listed = [case for case in contract.cases if case.quick and not is_heavy(contract)]
    for seed, case in enumerate([*listed[1:], *_small_cases(contract, 3)]):
        [call] = Workload(contract, case, seed).begin_calls(1)
        call.play_reference()
        if problem := call.judge().problem:
            raise InputError(f"in case {case.name}, the reference does not pass the numerical gate itself: {problem}")
    if listed:
        vet(contract, listed[0])
