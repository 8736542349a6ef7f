"""Sorts a definition's axes into constants, run-time sizes with their ranges, derived sizes and caches."""

import graphlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sympy

from warpsmith.errors import InputError, unknown
from warpsmith.targets.importing import conventions
from warpsmith.targets.importing.formats import Argument, Problem, Workload

USUAL_ROWS, USUAL_LONG, USUAL_SHORT = 64, 1024, 8


def names_in(expression: object) -> set[str]:
    return set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", str(expression)))


@dataclass
class Axes:
    constants: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, range] = field(default_factory=dict)
    """The first counts the rows."""
    derived: dict[str, str] = field(default_factory=dict)
    caches: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    per_workload: bool = False

    @property
    def names(self) -> set[str]:
        return {*self.constants, *self.ranges, *self.derived, *self.caches}

    def sources(self) -> dict[str, str]:
        found = {name: repr(value) for name, value in self.constants.items()}
        for name, values in self.ranges.items():
            found[name] = "ws.PER_WORKLOAD" if self.per_workload else f"ws.Range({values[0]}, {values[-1]})"
        found |= {name: repr(self.derived[name]) for name in _in_order(self.derived)}
        return found | dict.fromkeys(self.caches, "ws.Slots()")


def _in_order(derived: Mapping[str, str]) -> list[str]:
    needs = {name: sorted(names_in(expression) & derived.keys()) for name, expression in derived.items()}
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"the axes {' and '.join(error.args[1][1:])} are defined by each other") from None


def sort_axes(
    problem: Problem, tensors: Mapping[str, Argument], workloads: Sequence[Workload], chosen: Mapping[str, range]
) -> Axes:
    """`tensors` are the inputs that the kernel takes, and `chosen` the user's own ranges."""
    used = [size for each in (*problem.outputs.values(), *tensors.values()) for size in each.shape or ()]
    in_inputs = {size for each in tensors.values() for size in each.shape or ()}
    in_inputs |= problem.inputs.keys() & problem.axes.keys()  # a scalar that repeats an axis
    everything = list(dict.fromkeys([*(size for size in used if names_in(size)), *problem.axes]))
    for name in chosen.keys() - set(everything):
        raise InputError(f"--axis: {unknown('axis', name, map(str, everything))}")
    seen = {name: [each.axes[name] for each in workloads] for name in (workloads[0].axes if workloads else ())}
    axes = Axes({name: axis.value for name, axis in problem.axes.items() if axis.value is not None})
    axes.constants |= {name: values[0] for name, values in chosen.items() if len(values) == 1}
    axes.derived = {name: axis.expression for name, axis in problem.axes.items() if axis.expression}
    over_axes = [each for each in problem.constraints or () if _is_over(each, {*map(str, everything), "min", "max"})]

    def still_open() -> list[str]:
        return [name for name in map(str, everything) if name not in {*axes.names, *chosen}]

    for constraint in over_axes:
        if solution := _solved(constraint, still_open(), axes.derived):
            axes.derived |= solution
        else:
            axes.constraints.append(constraint)
    for name in (name for name in still_open() if name in in_inputs):
        leads = all(name not in (each.shape or ())[1:] for each in tensors.values())
        if re.fullmatch(conventions.CACHE_AXIS, name) and leads and _is_indexed(name, problem, tensors):
            axes.caches.append(name)
        elif expression := conventions.derived_axis(name, {*problem.axes, *axes.constants}):
            axes.derived[name] = expression
        elif name not in seen and (expression := conventions.guessed_axis(name, problem, problem.axes)):
            axes.derived[name] = expression
            axes.notes.append(f"The definition leaves {name} open. It is taken to be {expression}.")
    needed = in_inputs.union(*(names_in(axes.derived[name]) for name in axes.derived))
    for name in [name for name in map(str, everything) if name in needed and name not in axes.names]:
        least = (
            2
            if any(each.shape == [name] and re.fullmatch(conventions.OFFSETS, key) for key, each in tensors.items())
            else 1
        )
        if name in chosen:
            axes.ranges[name] = chosen[name]
        elif (
            name in seen
            and (axis := problem.axes[name]).type == "const"
            and axis.value is None
            and len(set(seen[name])) == 1
        ):
            axes.constants[name] = seen[name][0]
        elif name in seen:
            axes.ranges[name] = range(least, max(least, *seen[name]) + 1)
        else:
            usual = USUAL_SHORT if axes.ranges else USUAL_ROWS
            axes.ranges[name] = range(least, (USUAL_LONG if re.fullmatch(conventions.LONG_AXIS, name) else usual) + 1)
    axes.constraints = [each for each in axes.constraints if not names_in(each) & {*axes.caches, *still_open()}]
    return axes


def _is_over(constraint: str, names: set[str]) -> bool:
    """The format also allows prose, and statements about a tensor's values."""
    try:
        return set(compile(constraint.strip(), "constraint", "eval").co_names) <= names
    except SyntaxError:
        return False


def _is_indexed(axis: str, problem: Problem, tensors: Mapping[str, Argument]) -> bool:
    kinds = (conventions.integer_values(name, each, problem, [axis], "") for name, each in tensors.items())
    return f"ws.Into({axis!r})" in kinds


def _solved(constraint: str, open_axes: Sequence[str], derived: Mapping[str, str]) -> dict[str, str]:
    """An equation gives the last of its open axes, unless it has one alone on a side."""
    left, equals, right = (part.strip() for part in constraint.partition("=="))
    if not equals or re.search(r"[<>=%]|\b(and|or|if)\b", left + " " + right):
        return {}
    for alone, other in ((left, right), (right, left)):
        depends = names_in(other).union(*(names_in(derived.get(name, "")) for name in names_in(other)))
        if alone in open_axes and alone not in depends:
            return {alone: other}
    if not (unknowns := [name for name in open_axes if name in names_in(constraint)]) or "/" in constraint:
        return {}
    symbols = {name: sympy.Symbol(name) for name in names_in(constraint)}
    solutions = sympy.solve(sympy.sympify(f"({left}) - ({right})", symbols), symbols[unknowns[-1]])
    if len(solutions) != 1 or (len(unknowns) > 1 and sympy.fraction(sympy.together(solutions[0]))[1] != 1):
        return {}
    top, bottom = sympy.fraction(sympy.together(solutions[0]))
    return {
        unknowns[-1]: str(top)
        if bottom == 1
        else f"({top}) // ({bottom})"
        if top.is_Add or bottom.is_Mul
        else f"{top} // {bottom}"
    }
