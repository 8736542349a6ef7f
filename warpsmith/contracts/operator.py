"""A contract in short: a plain torch function with its axes, inputs and outputs. docs/operators.md describes it."""

import inspect
import itertools
import keyword
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from warpsmith.buckets import bucket_of, within_bucket
from warpsmith.contracts import draws
from warpsmith.contracts.domain import Domain, Pool, Range
from warpsmith.contracts.nearby import reconsidered
from warpsmith.contracts.plain_reference import PlainCall, unchanged_rows
from warpsmith.contracts.spec import Buffer, Case, Tensors, Write
from warpsmith.contracts.values import Between, Bits, Draw, Into, Normal, Recorded, Size, Values, value_of
from warpsmith.errors import unknown

SCRATCH, SCRATCH_BYTES = "scratch", 8 << 20
PER_WORKLOAD = None
"""An axis that is a compile-time constant, with the values that the workloads give it."""
RESERVED = (SCRATCH, "stream", "cfg", "buffers", "sms", "arch", "rank", "ranks", "capture", "without")
_CACHE_BYTES, _HUGE_BYTES, _QUICK_BYTES = 16 << 30, 256 << 20, 16 << 20


@dataclass(frozen=True)
class Slots:
    """An axis that counts a cache's slots. It may have up to `most`, by default as many as fill 16 GB."""

    most: int | None = None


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
    axes: Mapping[str, int | str | Range | Slots | None]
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
    tensors: dict[str, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        tensors = {name: each for name, each in self.inputs.items() if isinstance(each, Tensor)}
        for name, output in self.outputs.items():
            if output is None and name not in tensors:
                raise ValueError(f"the output {name} needs a Tensor, since it is no input")
            if output and name in self.inputs:
                raise ValueError(f"{name} is an input too, so give the output as None")
            tensors[name] = output or replace(tensors[name], in_place=True)
        object.__setattr__(self, "tensors", tensors)
        for name in (names := [*self.axes, *{**self.inputs, **self.outputs}]):
            if (
                name in RESERVED
                or names.count(name) > 1
                or not name.isidentifier()
                or keyword.iskeyword(name)
                or name[0] == "_"
            ):
                raise ValueError(f"{name!r} cannot name an axis, input or output: it is taken, or is no plain name")
        for name, parameter in inspect.signature(self.function).parameters.items():
            if name not in names and parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
                raise ValueError(f"the function takes an {unknown('axis or input', name, [*self.axes, *self.inputs])}")

    @property
    def rows_axis(self) -> str:
        varying = (name for name, axis in self.axes.items() if axis is PER_WORKLOAD or isinstance(axis, Range))
        return next(varying, "rows")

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
        listed = [self._workload_of(case) for case in self.cases()]
        like = rng.choice([each for each in listed if each.get(self.rows_axis, 1) in rows] or listed)
        if isinstance(self.axes.get(self.rows_axis), Range):
            like = self._repaired(
                {**like, self.rows_axis: draws.scalar(Range(rows[0], rows[-1], rows.step), int, "mixed", rng)}
            )
        return self._case({**like, "without": rng.choice(self._omissions())})

    def variants(self, served: Sequence[range]) -> list[Case]:
        """A case for each binary that a deployment may need."""
        workloads = [self._workload_of(case) for case in self.cases()]
        if isinstance(self.axes.get(self.rows_axis), Range):
            workloads += [self._repaired({**each, self.rows_axis: rows[-1]}) for rows in served for each in workloads]
        return [self._case({**each, "without": absent}) for each in workloads for absent in self._omissions()]

    def buffers(self, case: Case) -> list[Buffer]:
        known = self._known(case)

        def role(name: str, tensor: Tensor) -> Any:
            given = "state" if tensor.in_place else "constant" if tensor.constant else "input"
            return given if name in self.inputs else "output"

        present = {name: each for name, each in self.tensors.items() if case.dims.get(f"has_{name}", 1)}
        own = [Buffer(name, role(name, t), t.dtype, _shape(t, known)) for name, t in present.items()]
        return [*own, Buffer(SCRATCH, "scratch", torch.float32, (SCRATCH_BYTES // 4,))]

    def scalar_ranges(self, case: Case) -> dict[str, Range]:
        ranges = {name: axis for name, axis in self.axes.items() if isinstance(axis, Range)}
        return ranges | {name: Range(s.low, s.high) for name, s in self.inputs.items() if isinstance(s, Scalar)}

    def domain(self, case: Case) -> Domain:
        known, ranges, present = self._known(case), self.scalar_ranges(case), self.buffers(case)
        ranges |= {name: self._narrowed(name, known) for name in ranges if name in self.axes}
        values = {each.name: self.tensors[each.name].values for each in present if each.is_given}
        ranges |= {name: each.range(known) for name, each in values.items() if isinstance(each, Between)}
        pools = []
        for axis, slots in ((name, each) for name, each in self.axes.items() if isinstance(each, Slots)):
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
        return [
            (
                replace(exact, kept=unchanged_rows(tensors[own.buffer], own.value)) if own.buffer in cached else exact,
                own,
            )
            for exact, own in self.plain_call(case, tensors).writes()
        ]

    def reconsidered(
        self, case: Case, tensors: Tensors, pairs: Sequence[tuple[Write, Write]]
    ) -> list[tuple[Write, Write]]:
        got = {exact.buffer: tensors[f"{exact.buffer} after"] for exact, _ in pairs}
        return reconsidered(self.plain_call(case, tensors).exactly, pairs, got)

    def moved_bytes(self, case: Case) -> int:
        """At most: which of its inputs the function needs may depend on their values."""
        return sum(each.size_bytes * (1 + (each.kind == "state")) for each in self.buffers(case) if each.is_judged)

    def _known(self, case: Case) -> dict[str, Any]:
        return self._with_derived({**case.dims, **case.scalars})

    def _with_derived(self, given: Mapping[str, Any]) -> dict[str, Any]:
        known = dict(given)
        for name, axis in self.axes.items():
            known |= {name: value_of(axis, known)} if isinstance(axis, int | str) else {}
        for name in (name for name, axis in self.axes.items() if isinstance(axis, Slots)):
            counts = [math.prod(_shape(each, known)) for each in self.tensors.values() if each.values == Into(name)]
            known[name] = 1 + max(counts, default=0)
        return known

    def _usual_workloads(self) -> list[dict[str, int]]:
        if not isinstance(within := self.axes.get(self.rows_axis), Range):
            return [{}]
        counts = {count for count in (within.values[0], 8, 64, within.values[-1]) if count in within.values}
        return [self._repaired({self.rows_axis: count}) for count in sorted(counts)]

    def _omissions(self) -> list[list[str]]:
        """The sets of optional inputs that a call may go without: none, each one, and all."""
        optional = [name for name, each in self.tensors.items() if each.optional]
        return [[], *([name] for name in optional), *[optional] * (len(optional) > 1)]

    def _without(self, case: Case) -> list[str]:
        return [name for name in self.tensors if not case.dims.get(f"has_{name}", 1)]

    def _workload_of(self, case: Case) -> dict[str, Any]:
        fixed = {name: case.dims[name] for name, axis in self.axes.items() if axis is PER_WORKLOAD}
        return {**fixed, **case.scalars, "capture": case.capture}

    def _case(self, workload: Mapping[str, Any], **flags: Any) -> Case:
        ranges = {name: axis for name, axis in self.axes.items() if isinstance(axis, Range)}
        scalars = {name: each for name, each in self.inputs.items() if isinstance(each, Scalar)}
        fixed = [name for name, axis in self.axes.items() if axis is PER_WORKLOAD]
        for name in workload.keys() - {*ranges, *scalars, *fixed, "capture", "without"}:
            raise ValueError(
                f"a workload has an {unknown('run-time axis or scalar', name, [*ranges, *scalars, *fixed])}"
            )
        values = {name: workload.get(name, within.values[-1]) for name, within in ranges.items()}
        values |= {name: type(each.usual)(workload.get(name, each.usual)) for name, each in scalars.items()}
        known = self._with_derived({**values, **{name: workload[name] for name in fixed}})
        dims = {name: known[name] for name in self._compile_time_axes()}
        dims |= {f"max_{name}": within.values[-1] for name, within in ranges.items()}
        dims |= {
            f"has_{n}": int(n not in workload.get("without", ())) for n, each in self.tensors.items() if each.optional
        }
        sizes = "x".join(str(known[name]) for name in self.axes if name in (*ranges, *fixed)) or "1"
        name = "-no-".join([sizes, *workload.get("without", ())])
        for scalar, within in self.scalar_ranges(
            case := Case(name, dims, values, axis=self.rows_axis, **flags)
        ).items():
            if not within.low <= values[scalar] <= within.high or (
                scalar in ranges and values[scalar] not in within.values
            ):
                raise ValueError(f"a workload has {scalar}={values[scalar]}, and its range is {within}")
        if broken := [each for each in self.constraints if not value_of(each, known)]:
            raise ValueError(f"the workload {name} breaks the constraint {broken[0]}")
        if (rows := self.rows_axis) in ranges:
            dims[f"max_{rows}"] = within_bucket(ranges[rows].values, bucket_of(values[rows]))[-1]
        elif rows not in dims:
            dims[rows] = 1
        return replace(case, capture=workload.get("capture", ""))

    def _compile_time_axes(self) -> list[str]:
        found: list[str] = []
        for name, axis in self.axes.items():
            steady = isinstance(axis, str) and all(each in found for each in self._axes_in(axis))
            found += [name] * (steady or axis is PER_WORKLOAD or isinstance(axis, int))
        return found

    def _axes_in(self, expression: str) -> list[str]:
        return [name for name in compile(expression, "axis", "eval").co_names if name in self.axes]

    def _last_range_in(self, expression: str) -> int:
        """The place among the axes of the last run-time one that it depends on."""
        places = (
            self._last_range_in(axis) if isinstance(axis := self.axes[name], str) else list(self.axes).index(name)
            for name in self._axes_in(expression)
            if isinstance(self.axes[name], str | Range)
        )
        return max(places, default=-1)

    def _narrowed(self, name: str, known: Mapping[str, Any]) -> Range:
        """Its range, as far as the constraints allow it beside the axes before it."""
        within = self.axes[name]
        assert isinstance(within, Range)
        own = [each for each in self.constraints if self._last_range_in(each) == list(self.axes).index(name)]

        def allowed(values: Any) -> Iterator[int]:
            return (v for v in values if all(value_of(each, self._with_derived({**known, name: v})) for each in own))

        if not own or not (first := list(itertools.islice(allowed(within.values), 2))):
            return within
        return Range(first[0], next(allowed(reversed(within.values))), first[-1] - first[0] or 1)

    def _repaired(self, workload: Mapping[str, Any]) -> dict[str, Any]:
        """With each later axis moved to the nearest value that the constraints allow."""
        ranges = {name: axis for name, axis in self.axes.items() if isinstance(axis, Range)}
        found = {name: within.values[-1] for name, within in ranges.items()} | dict(workload)
        for name in ranges:
            values = self._narrowed(name, found).values
            found[name] = values[min(max(0, (found[name] - values[0]) // values.step), len(values) - 1)]
        return found


def _made(values: Values, draw: Draw, given: object) -> torch.Tensor:
    return torch.as_tensor(values(draw) if given is None else given).to(draw.dtype)


def _shape(tensor: Tensor, known: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(value_of(size, known) for size in tensor.shape)
