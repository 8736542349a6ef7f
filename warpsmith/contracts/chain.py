"""Makes one contract out of several whose kernels run one after another.

A step's buffer `name` is `step_name` in the chain, unless it is linked to another. Each step is judged on what the
steps before it really wrote, so a bound does not grow along the chain. A step for one GPU gets the same data on
every rank.

By default only the first step's buffers stay settled. A later step's count as written by the kernel before the chain,
so the emulator passes an early read of one only if the steps between really hold it back until that kernel has ended.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import ModuleType

import torch

from warpsmith.contracts.domain import Domain, Pool, Range
from warpsmith.contracts.spec import Buffer, Case, Tensors, Values, Write


@dataclass(frozen=True)
class Step:
    name: str
    contract: ModuleType
    case: Case
    links: Mapping[str, str] = field(default_factory=dict)
    """Its buffers that an earlier step has too, with their names in the chain."""

    def outer(self, name: str) -> str:
        return self.links.get(name, f"{self.name}_{name}")

    def own_buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.contract.buffers(self.case) if buffer.name not in self.links]

    def within(self, chain: Case) -> "Step":
        """With its part of what was drawn for a call of the chain."""
        prefix = f"{self.name}_"
        scalars = {name: chain.scalars.get(prefix + name, value) for name, value in self.case.scalars.items()}
        drawn = {name.removeprefix(prefix): each for name, each in chain.drawn.items() if name.startswith(prefix)}
        return replace(self, case=replace(self.case, scalars=scalars, drawn=drawn))

    def lays_out_a_link(self, scalar: str) -> bool:
        """Then the step that writes the buffer decides it."""
        other = replace(self.case, scalars={**self.case.scalars, scalar: self.case.scalars[scalar] + 1})
        pairs = zip(self.contract.buffers(self.case), self.contract.buffers(other), strict=True)
        return any(one != two for one, two in pairs if one.name in self.links)

    def inner(self, tensors: Tensors) -> Tensors:
        return {
            each.name: tensors[self.outer(each.name)] for each in self.own_buffers() if self.outer(each.name) in tensors
        }


def parts(steps: Sequence[Step]) -> dict[str, tuple[str, Mapping[str, int]]]:
    return {step.name: (step.contract.__name__.split(".")[-2], step.case.dims) for step in steps}


def moved_bytes(steps: Sequence[Step]) -> int:
    """Without the activations between the steps."""
    linked = [each for step in steps for each in step.contract.buffers(step.case) if each.name in step.links]
    between = sum(each.size_bytes for each in linked if each.kind == "input")
    return sum(step.contract.moved_bytes(step.case) for step in steps) - 2 * between


def buffers(steps: Sequence[Step], settled: Collection[str] = ()) -> list[Buffer]:
    """`settled` names later steps whose settled buffers stay so."""
    for before, step in pairwise(steps):
        written = {before.outer(b.name) for b in before.contract.buffers(before.case) if b.kind in ("output", "state")}
        for buffer in step.contract.buffers(step.case):
            if buffer.role != buffer.kind and step.outer(buffer.name) in written:
                raise ValueError(f"{step.name} takes {buffer.name} as settled, but {before.name} has just written it")
    early = steps[0].name, *settled
    return [
        replace(buffer, name=step.outer(buffer.name), role=buffer.role if step.name in early else buffer.kind)
        for step in steps
        for buffer in step.own_buffers()
    ]


def domain(steps: Sequence[Step]) -> Domain:
    """The steps' domains together. What one step writes for another is that step's to decide."""
    parts = [(step, step.contract.domain(step.case)) for step in steps]

    def names(step: Step, own: Iterable[str]) -> list[str]:
        return [step.outer(name) for name in own if name not in step.links]

    def undefined(tensors: Tensors) -> Tensors:
        found = [(step, part.undefined(step.inner(tensors))) for step, part in parts if part.undefined]
        return {step.outer(name): masks[name] for step, masks in found for name in masks if name not in step.links}

    def ranges(step: Step, part: Domain) -> dict[str, Range]:
        fixed = {name: Range(value, value) for name, value in step.case.scalars.items() if step.lays_out_a_link(name)}
        return {step.outer(name): each for name, each in {**part.ranges, **fixed}.items() if name not in step.links}

    marks = [lambda t, s=step, p=part: p.padding(s.inner(t)) for step, part in parts if part.padding]
    return Domain(
        ranges={name: each for step, part in parts for name, each in ranges(step, part).items()},
        pools=[
            Pool(
                names(step, pool.buffers),
                pool.slots,
                {step.outer(n): k for n, k in pool.indices.items()},
                pool.reserved,
            )
            for step, part in parts
            for pool in part.pools
        ],
        undefined=undefined,
        padded=[name for step, part in parts for name in names(step, part.padded)],
        padding=marks[0] if marks else None,
        kept=[name for step, part in parts for name in names(step, part.kept)],
    )


def scalars(steps: Sequence[Step]) -> dict[str, int]:
    return {step.outer(name): value for step in steps for name, value in step.case.scalars.items()}


def generate(steps: Sequence[Step], rng: torch.Generator) -> Values:
    made = [(step, step.contract.generate(step.case, rng)) for step in steps]
    return {
        step.outer(name): value for step, values in made for name, value in values.items() if name not in step.links
    }


def reference(steps: Sequence[Step], tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    current, writes = dict(tensors), list[Write]()
    for index, step in enumerate(steps):
        shared_later = {name for later in steps[index + 1 :] for name in later.links.values()}
        own, passed_on = {}, set()
        for buffer in step.contract.buffers(step.case):
            name = step.outer(buffer.name)
            if buffer.kind == "input" and buffer.name in step.links:
                own[buffer.name] = _as_input(tensors[f"{name} after"], buffer, step.case.ranks)
            elif name in current:
                own[buffer.name] = current[name]
                if buffer.kind == "state" and name in shared_later:  # the kernel's value of it does not last
                    passed_on.add(name)
                elif f"{name} after" in tensors:
                    own[f"{buffer.name} after"] = tensors[f"{name} after"]
        for write in step.contract.reference(step.case, own, dtype):
            if (name := step.outer(write.buffer)) in passed_on:
                current[name] = write.value
            else:
                writes.append(replace(write, buffer=name))
    return writes


def _as_input(written: torch.Tensor, buffer: Buffer, ranks: int) -> torch.Tensor:
    pitch = buffer.size_bytes // buffer.dtype.itemsize * (written.nbytes == ranks * buffer.size_bytes)
    by_rank = written.as_strided((ranks, *buffer.shape), (pitch, *buffer.strides))
    return by_rank if buffer.sharded else by_rank[0]
