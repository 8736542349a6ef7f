"""A contract in short: a plain torch function with its axes, inputs and outputs. docs/operators.md describes it."""

import inspect
import keyword
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from warpsmith.buckets import bucket_of, within_bucket
from warpsmith.contracts import draws
from warpsmith.contracts.axes import Axes, Axis
from warpsmith.contracts.domain import Domain, Pool, Range
from warpsmith.contracts.nearby import reconsidered
from warpsmith.contracts.plain_reference import PlainCall, unchanged_rows
from warpsmith.contracts.spec import Buffer, Case, Tensors, Write
from warpsmith.contracts.values import Between, Bits, Draw, Into, Normal, Recorded, Size, Values, value_of
from warpsmith.errors import unknown

SCRATCH, SCRATCH_BYTES = "scratch", 8 << 20
RESERVED = (SCRATCH, "stream", "cfg", "buffers", "sms", "arch", "rank", "ranks", "capture", "without")
_CACHE_BYTES, _HUGE_BYTES, _QUICK_BYTES = 16 << 30, 256 << 20, 16 << 20


@dataclass(frozen=True)
class Tensor:
    dtype: torch.dtype
    shape: Sequence[Size]
    values: Values | None = None
    """By default normal numbers, or any bits of an integer type."""
    in_place: bool = False
    optional: bool = False
    constant: bool = False
    """No launch that may still be running has written it, so a kernel may read it before the PDL wait."""


@dataclass(frozen=True)
class Scalar:
    usual: float
    """Its type is the scalar's: int, float or bool."""
    low: float
    high: float


@dataclass(frozen=True)
class Definition:
    """The problem that the operator was made from, which a solution must answer to."""

    name: str
    inputs: Sequence[str]
    outputs: Mapping[str, str]
    """By the definition's name, the buffer."""
    fixed: Mapping[str, object] = field(default_factory=dict)
    """Inputs that the kernel does not take, each with the one value that it computes for."""


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    axes: Mapping[str, Axis]
    """A constant, an expression over earlier axes, or the range of a run-time size. The first range counts the rows."""
    inputs: Mapping[str, Tensor | Scalar]
    outputs: Mapping[str, Tensor | None]
    """What the function returns, in order. None stands for the new value of the input with that name."""
    workloads: Sequence[Mapping[str, Any]] = ()
    """The timed calls: values of axes and scalars, a `capture`, and the optional inputs that it goes `without`."""
    constraints: Sequence[str] = ()
    products: torch.dtype | None = None
    """A kernel may round the operands of a matrix product to this type."""
    custom_inputs: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """From the axes and scalars, some of the inputs, in place of their `values`."""
    definition: Definition | None = None

    def __post_init__(self) -> None:
        names = [*self.axes, *{**self.inputs, **self.outputs}]
        for name in names:
            plain = name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")
            if not plain or name in RESERVED or names.count(name) > 1:
                raise ValueError(f"{name!r} cannot name an axis, input or output: it is taken, or is no plain name")
        for name, output in self.outputs.items():
            if (output is None) != isinstance(self.inputs.get(name), Tensor):
                raise ValueError(f"the output {name} must be None if it is an input too, and otherwise a Tensor")
        for name, parameter in inspect.signature(self.function).parameters.items():
            if name not in names and parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
                raise ValueError(f"the function takes an {unknown('axis or input', name, [*self.axes, *self.inputs])}")

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The inputs, and then the outputs."""
        given = {name: each for name, each in self.inputs.items() if isinstance(each, Tensor)}
        return given | {name: each or replace(given[name], in_place=True) for name, each in self.outputs.items()}

    @cached_property
    def optional(self) -> list[str]:
        return [name for name, each in self.tensors.items() if each.optional]

    @cached_property
    def scalar_ranges(self) -> dict[str, Range]:
        return self._axes.ranges | {name: Range(each.low, each.high) for name, each in self._scalars.items()}

    @cached_property
    def _scalars(self) -> dict[str, Scalar]:
        return {name: each for name, each in self.inputs.items() if isinstance(each, Scalar)}

    @cached_property
    def _axes(self) -> Axes:
        return Axes(self.axes, self.constraints)

    def cases(self) -> list[Case]:
        timed = [self._case(each, timed=True) for each in self.workloads or self._usual_workloads()]
        timed.sort(key=self.moved_bytes)
        small = [
            case for case in timed[1:] if self.moved_bytes(case) <= max(_QUICK_BYTES, 2 * self.moved_bytes(timed[0]))
        ]
        cases = [replace(case, quick=case is timed[0] or case in small[-1:]) for case in timed]
        untried = (each for each in self._omissions() if all(self._without(case) != each for case in timed))
        cases += [self._case({**self._workload_of(timed[0]), "without": each}, quick=True) for each in untried]
        names = [case.name for case in cases]
        return [replace(c, name=c.name + f"-{i}" * (names.count(c.name) > 1)) for i, c in enumerate(cases)]

    def hidden_case(self, rng: random.Random, rows: range) -> Case:
        listed, axes = [self._workload_of(case) for case in self.cases()], self._axes
        like = rng.choice([each for each in listed if each.get(axes.rows, 1) in rows] or listed)
        if axes.rows in axes.ranges:
            count = draws.scalar(Range(rows[0], rows[-1], rows.step), int, "mixed", rng)
            like = axes.repaired({**like, axes.rows: count})
        return self._case({**like, "without": rng.choice(self._omissions())})

    def variants(self, served: Sequence[range]) -> list[Case]:
        """A case for each binary that a deployment may need."""
        workloads, axes = [self._workload_of(case) for case in self.cases()], self._axes
        if axes.rows in axes.ranges:
            workloads += [axes.repaired({**each, axes.rows: rows[-1]}) for rows in served for each in workloads]
        return [self._case({**each, "without": absent}) for each in workloads for absent in self._omissions()]

    def buffers(self, case: Case) -> list[Buffer]:
        known = self._known(case)

        def role(name: str, tensor: Tensor) -> Any:
            given = "state" if tensor.in_place else "constant" if tensor.constant else "input"
            return given if name in self.inputs else "output"

        present = {name: each for name, each in self.tensors.items() if name not in self._without(case)}
        own = [Buffer(name, role(name, t), t.dtype, _shape(t, known)) for name, t in present.items()]
        return [*own, Buffer(SCRATCH, "scratch", torch.float32, (SCRATCH_BYTES // 4,))]

    def domain(self, case: Case) -> Domain:
        known, present = self._known(case), self.buffers(case)
        ranges = self.scalar_ranges | {name: self._axes.narrowed(name, known) for name in self._axes.ranges}
        values = {each.name: self.tensors[each.name].values for each in present if each.is_given}
        ranges |= {name: each.range(known) for name, each in values.items() if isinstance(each, Between)}
        pools = []
        for axis, slots in self._axes.caches.items():
            held = [each for each in present if each.is_judged and list(self.tensors[each.name].shape[:1]) == [axis]]
            most = slots.most or min(1 << 30, _CACHE_BYTES * known[axis] // sum(each.size_bytes for each in held))
            indices = {name: 1 for name, each in values.items() if each == Into(axis)}
            pools += [Pool([each.name for each in held], most, indices)] * bool(held)
        return Domain(ranges, pools)

    def uses_capture(self, case: Case) -> bool:
        """A drawn call has other sizes than were recorded."""
        return not case.moves or any(isinstance(each.values, Recorded) for each in self.tensors.values())

    def generate(self, case: Case, rng: torch.Generator) -> dict[str, Any]:
        known, custom = self._known(case), dict[str, Any]()
        if self.custom_inputs:
            with torch.random.fork_rng([]):
                torch.manual_seed(int(torch.randint(1 << 62, (), generator=rng)))
                custom = dict(self.custom_inputs(known))
        given = [each for each in self.buffers(case) if each.is_given]
        for buffer in sorted(given, key=lambda each: getattr(self.tensors[each.name].values, "ORDER", 0)):
            values = self.tensors[buffer.name].values or (Normal() if buffer.dtype.is_floating_point else Bits())
            made = {**custom, **case.drawn}.get(buffer.name)
            draw = Draw(buffer.shape, buffer.dtype, rng, known, varied=bool(case.moves))
            make = partial(_made, values, draw, made)
            known[buffer.name] = make if buffer.size_bytes > _HUGE_BYTES else make()  # a huge one is then never copied
        return {each.name: known[each.name] for each in given}

    def plain_call(self, case: Case, tensors: Tensors) -> PlainCall:
        given = {name: tensors.get(name) for name in self.inputs if name in self.tensors}
        written = [each for each in self.buffers(case) if each.kind in ("output", "state")]
        return PlainCall(self.function, self._known(case) | given, list(self.outputs), written, self.products)

    def reference(self, case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
        call = self.plain_call(case, tensors)
        return [Write(*each) for each in (call.exactly() if dtype == torch.float64 else call.as_written()).items()]

    def references(self, case: Case, tensors: Tensors) -> list[tuple[Write, Write]]:
        """A row of a cache that the function leaves alone must keep its bits."""
        cached = {name for pool in self.domain(case).pools for name in pool.buffers}
        pairs = self.plain_call(case, tensors).writes()
        kept = {own.buffer: unchanged_rows(tensors[own.buffer], own.value) for _, own in pairs if own.buffer in cached}
        return [(replace(exact, kept=kept.get(exact.buffer)), own) for exact, own in pairs]

    def reconsidered(
        self, case: Case, tensors: Tensors, pairs: Sequence[tuple[Write, Write]]
    ) -> list[tuple[Write, Write]]:
        got = {exact.buffer: tensors[f"{exact.buffer} after"] for exact, _ in pairs}
        return reconsidered(self.plain_call(case, tensors).exactly, pairs, got)

    def moved_bytes(self, case: Case) -> int:
        """At most: which of its inputs the function needs may depend on their values."""
        return sum(each.size_bytes * (1 + (each.kind == "state")) for each in self.buffers(case) if each.is_judged)

    def _known(self, case: Case) -> dict[str, Any]:
        """The axes and scalars. A cache has one slot more than a call has indices into it."""
        known = self._axes.completed({**case.dims, **case.scalars})
        for name in self._axes.caches:
            counts = [math.prod(_shape(each, known)) for each in self.tensors.values() if each.values == Into(name)]
            known[name] = 1 + max(counts, default=0)
        return known

    def _usual_workloads(self) -> list[dict[str, int]]:
        if not (within := self._axes.ranges.get(self._axes.rows)):
            return [{}]
        counts = {count for count in (within.values[0], 8, 64, within.values[-1]) if count in within.values}
        return [self._axes.repaired({self._axes.rows: count}) for count in sorted(counts)]

    def _omissions(self) -> list[list[str]]:
        """The sets of optional inputs that a call may go without: none, each one, and all."""
        return [[], *([name] for name in self.optional), *[self.optional] * (len(self.optional) > 1)]

    def _without(self, case: Case) -> list[str]:
        return [name for name in self.optional if not case.dims[f"has_{name}"]]

    def _workload_of(self, case: Case) -> dict[str, Any]:
        return {**{name: case.dims[name] for name in self._axes.per_workload}, **case.scalars, "capture": case.capture}

    def _case(self, workload: Mapping[str, Any], **flags: Any) -> Case:
        axes, absent = self._axes, workload.get("without", ())
        known = self._checked(workload)
        most = {name: within.values[-1] for name, within in axes.ranges.items()}
        if axes.rows in most:
            most[axes.rows] = within_bucket(axes.ranges[axes.rows].values, bucket_of(known[axes.rows]))[-1]
        dims = {name: known[name] for name in axes.compile_time} | ({} if axes.rows in known else {axes.rows: 1})
        dims |= {
            f"max_{name}": value for name, value in most.items() if f"max_{name}" not in {*self.axes, *self.inputs}
        }
        dims |= {f"has_{name}": int(name not in absent) for name in self.optional}
        title = "-no-".join(["x".join(str(known[name]) for name in axes.varying) or "1", *absent])
        scalars = {name: known[name] for name in self.scalar_ranges}
        return Case(title, dims, scalars, capture=workload.get("capture", ""), axis=axes.rows, **flags)

    def _checked(self, workload: Mapping[str, Any]) -> dict[str, Any]:
        """Its axes and scalars, with those that it leaves out."""
        axes, names = self._axes, [*self.scalar_ranges, *self._axes.per_workload]
        for name in workload.keys() - {*names, "capture", "without"}:
            raise ValueError(f"a workload has an {unknown('run-time axis or scalar', name, names)}")
        for name in set(workload.get("without", ())) - set(self.optional):
            raise ValueError(f"a workload goes without an {unknown('optional input', name, self.optional)}")
        values = {name: workload.get(name, within.values[-1]) for name, within in axes.ranges.items()}
        values |= {name: type(each.usual)(workload.get(name, each.usual)) for name, each in self._scalars.items()}
        for name, within in self.scalar_ranges.items():
            if not (
                values[name] in within.values if name in axes.ranges else within.low <= values[name] <= within.high
            ):
                raise ValueError(f"a workload has {name}={values[name]}, and its range is {within}")
        known = axes.completed(values | {name: workload[name] for name in axes.per_workload})
        for constraint in (each for each in self.constraints if not value_of(each, known)):
            raise ValueError(f"the workload {values} breaks the constraint {constraint}")
        return known


def _made(values: Values, draw: Draw, given: object) -> torch.Tensor:
    return torch.as_tensor(values(draw) if given is None else given).to(draw.dtype)


def _shape(tensor: Tensor, known: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(value_of(size, known) for size in tensor.shape)
