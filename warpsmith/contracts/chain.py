"""Makes one contract out of several whose kernels run one after another.

A step's buffer `name` is `step_name` in the chain, unless it is linked to another. Each step is judged on what the
steps before it really wrote, so a bound does not grow along the chain. A step for one GPU gets the same data on
every rank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType

import torch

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


def buffers(steps: Sequence[Step]) -> list[Buffer]:
    return [replace(buffer, name=step.outer(buffer.name)) for step in steps for buffer in step.own_buffers()]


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
            if buffer.role == "input" and buffer.name in step.links:
                own[buffer.name] = _as_input(tensors[f"{name} after"], buffer, step.case.ranks)
            elif name in current:
                own[buffer.name] = current[name]
                if buffer.role == "state" and name in shared_later:  # the kernel's value of it does not last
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
