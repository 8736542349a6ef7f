"""The values of one call, as the contract sees them: a listed case's own, or drawn from the domain."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from warpsmith.buckets import bucket_of, within_bucket
from warpsmith.contracts import draws
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.domain import Domain
from warpsmith.contracts.inference import Inferred
from warpsmith.contracts.spec import Buffer, Case, Values
from warpsmith.contracts.spread import Spread
from warpsmith.errors import InputError, unknown

MAX_SPAN_BYTES = 256 << 30


@dataclass(frozen=True)
class Call:
    case: Case
    """With this call's scalars and drawn values."""
    domain: Domain
    buffers: dict[str, Buffer]
    """As the host keeps them: one that is spread has no gaps."""
    values: Values
    move: str = ""
    spreads: dict[str, Spread] = field(default_factory=dict)
    slots: list[torch.Tensor | None] = field(default_factory=list)
    """For each pool, where the contract's slots lie in it."""

    @property
    def span(self) -> int:
        """The bytes that it takes of one GPU's memory."""
        return sum(self.spreads[n].span if n in self.spreads else each.size_bytes for n, each in self.buffers.items())


def listed_call(contract: Contract, case: Case, rng: torch.Generator) -> Call:
    domain = contract.domain(case)
    buffers = {buffer.name: buffer for buffer in contract.buffers(case)}
    return _laid_out(contract, Call(case, domain, buffers, contract.generate(case, rng)), [None] * len(domain.pools))


def drawn_call(contract: Contract, case: Case, inferred: Inferred, move: str, rng: random.Random) -> Call:
    if move == "garbage" and not contract.has_domain:  # nothing says that its kernels can take NaN
        move = "mixed"

    if siblings := inferred.siblings:
        sibling = {"high": siblings[-1], "low": siblings[0]}.get(move) or rng.choice(siblings)
        case = replace(case, scalars=sibling.scalars, family=sibling.family)

    def domain_of(case: Case) -> Domain:
        return inferred.added_to(contract.domain(case))

    for name in [name for name in domain_of(case).ranges if name in case.scalars]:
        within = domain_of(case).ranges[name]
        if name == case.axis:  # another bucket has another configuration, and so another binary
            counts = within_bucket(within.values, bucket_of(case.rows))
            within = replace(within, low=counts[0], high=counts[-1], empty=())
        case = replace(case, scalars={**case.scalars, name: draws.scalar(within, type(case.scalars[name]), move, rng)})
    buffers, drawn = {buffer.name: buffer for buffer in contract.buffers(case)}, dict[str, Any]()
    for name, within in domain_of(case).ranges.items():
        if (buffer := buffers.get(name)) and buffer.is_given:
            shape, whole = (case.ranks,) * buffer.sharded + buffer.shape, not buffer.dtype.is_floating_point
            drawn[name] = draws.tensor(within, shape, whole, move, rng).to(buffer.dtype)
        elif within.shape is not None:
            drawn[name] = draws.tensor(within, within.shape, isinstance(within.low + within.high, int), move, rng)
    case = replace(case, drawn=drawn)
    domain, buffers = domain_of(case), {buffer.name: buffer for buffer in contract.buffers(case)}
    values = {**contract.generate(case, torch.Generator().manual_seed(rng.getrandbits(63))), **drawn}
    used = [buffers[pool.buffers[0]].shape[0] for pool in domain.pools]
    if any(count > pool.slots for pool, count in zip(domain.pools, used, strict=True)):
        raise InputError(f"{contract.path}: the buffers of case {case.name} have more slots than their pool")
    slots = [draws.slots(pool, count, move, rng) for pool, count in zip(domain.pools, used, strict=True)]
    return _laid_out(contract, Call(case, domain, buffers, values, move), slots)


def undefined_in(contract: Contract, call: Call, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    masks = dict(contract.call(call.domain.undefined, tensors)) if call.domain.undefined else {}
    for name, mask in masks.items():
        if name not in tensors:
            raise InputError(f"{contract.path}: undefined: {unknown('constant, input or state', name, tensors)}")
        if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
            raise InputError(f"{contract.path}: undefined must give {name} a tensor of booleans")
        if mask.shape != (shape := call.buffers[name].shape)[: mask.ndim]:
            raise InputError(f"{contract.path}: undefined gives {name} a mask of {tuple(mask.shape)}; it is {shape}")
    return masks


def _laid_out(contract: Contract, call: Call, slots: list[torch.Tensor | None]) -> Call:
    pools = {name: (at, pool.slots) for pool, at in zip(call.domain.pools, slots, strict=True) for name in pool.buffers}
    spreads = {
        name: spread
        for name, buffer in call.buffers.items()
        if call.move and buffer.is_judged
        if (spread := Spread.of(buffer, *pools.get(name, (None, 0))))
    }
    if vast := [name for name, spread in spreads.items() if spread.span > MAX_SPAN_BYTES]:
        raise InputError(
            f"{contract.path}: in case {call.case.name}, its domain lets {vast[0]} span "
            f"{spreads[vast[0]].span >> 30} GB, and the limit is {MAX_SPAN_BYTES >> 30} GB"
        )
    buffers = {name: replace(each, strides=()) if name in spreads else each for name, each in call.buffers.items()}
    contract.require_fit(call.case, buffers.values())
    return replace(call, buffers=buffers, spreads=spreads, slots=slots)
