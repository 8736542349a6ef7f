"""An operator's axes: which are constants, which follow from others, and which values its constraints leave."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warpsmith.contracts.domain import Range
from warpsmith.contracts.values import value_of

PER_WORKLOAD = None
"""An axis that is a compile-time constant, with the values that the workloads give it."""
_SPOT_CHECKS = 16


@dataclass(frozen=True)
class Slots:
    """An axis that counts a cache's slots. It may have up to `most`, by default as many as fill 16 GB."""

    most: int | None = None


Axis = int | str | Range | Slots | None


class Axes:
    def __init__(self, declared: Mapping[str, Axis], constraints: Sequence[str]) -> None:
        self._declared, self._constraints = declared, constraints
        self.ranges = {name: axis for name, axis in declared.items() if isinstance(axis, Range)}
        self.caches = {name: axis for name, axis in declared.items() if isinstance(axis, Slots)}
        self.per_workload = [name for name, axis in declared.items() if axis is PER_WORKLOAD]
        self.varying = [name for name in declared if name in (*self.ranges, *self.per_workload)]
        self.rows = next(iter(self.varying), "rows")
        self.compile_time = [name for name in declared if name not in self.caches and not self._ranges_in(name)]
        self._narrowed: dict[tuple[Any, ...], Range] = {}

    def completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """With the constants, and with the axes that follow from these."""
        known = dict(given)
        for name, axis in self._declared.items():
            known |= {name: value_of(axis, known)} if isinstance(axis, int | str) else {}
        return known

    def narrowed(self, name: str, known: Mapping[str, Any]) -> Range:
        """Its range, as far as the constraints allow it beside the axes before it."""
        earlier = [*self.per_workload, *itertools.takewhile(lambda each: each != name, self.ranges)]
        if (key := (name, *(known[each] for each in earlier))) not in self._narrowed:
            self._narrowed[key] = self._narrow(name, known, {*earlier, name})
        return self._narrowed[key]

    def repaired(self, workload: Mapping[str, Any]) -> dict[str, Any]:
        """With each run-time axis at the nearest value that the constraints allow, from its own or its largest."""
        found = {name: within.values[-1] for name, within in self.ranges.items()} | dict(workload)
        for name in self.ranges:
            values = self.narrowed(name, found).values
            found[name] = values[min(max(0, (found[name] - values[0]) // values.step), len(values) - 1)]
        return found

    def _narrow(self, name: str, known: Mapping[str, Any], settled: set[str]) -> Range:
        within, own = (
            self.ranges[name],
            [each for each in self._constraints if {name} <= self._ranges_in(each) <= settled],
        )

        def allowed(values: Iterable[int]) -> Iterator[int]:
            return (v for v in values if all(value_of(each, self.completed({**known, name: v})) for each in own))

        if not own:
            return within
        if first := list(itertools.islice(allowed(within.values), 2)):
            found = Range(first[0], next(allowed(reversed(within.values))), first[-1] - first[0] or 1)
            spots = found.values[:: 1 + len(found.values) // _SPOT_CHECKS]
            if list(allowed(spots)) == list(spots):
                return found
        raise ValueError(
            f"{' and '.join(own)} must leave {name} a range of evenly spaced values, whatever comes before it"
        )

    def _ranges_in(self, expression: str) -> set[str]:
        """The run-time axes that it depends on."""
        found = set()
        for name in compile(expression, "axis", "eval").co_names:
            axis = self._declared.get(name)
            found |= self._ranges_in(axis) if isinstance(axis, str) else {name} & self.ranges.keys()
        return found
