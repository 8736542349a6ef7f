"""Writes the contract for a definition, and tries it before it is given to the user."""

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.targets.importing import conventions, trials
from warpsmith.targets.importing.axes import USUAL_SHORT, Axes, sort_axes
from warpsmith.targets.importing.binding import Binding
from warpsmith.targets.importing.draft import Draft
from warpsmith.targets.importing.formats import Problem, Workload, read_definition, read_workloads
from warpsmith.targets.importing.inputs import Inputs
from warpsmith.targets.importing.outputs import add_outputs
from warpsmith.targets.importing.recordings import add_workloads, size_limits
from warpsmith.targets.importing.reference_source import Reference, with_helpers

_USUAL_BYTES = 64 << 20  # that the largest call of a guessed range moves beyond the smallest
_SAMPLES = 6


class Unfinished(InputError):
    """The draft does not work, and a person may be able to mend it."""

    def __init__(self, error: InputError, source: str) -> None:
        raised = re.match(r"contract\.py:(\d+): (.*)", message := str(error), re.DOTALL)
        if raised and int(raised[1]) > 1:
            line = source.split("\n")[int(raised[1]) - 1].strip()
            message = f"the reference fails on inputs of the declared shapes, at `{line[:120]}`: {raised[2]}"
        super().__init__(message)
        self.source = source


def definition_import(
    path: Path, workloads: Path | None, helpers: Sequence[Path], chosen: Mapping[str, range]
) -> "Import":
    problem = read_definition(path)
    own = Reference.parse(problem.reference or "", f"the reference of {path}", besides=problem.custom_inputs_entrypoint)
    source, found = with_helpers(own.source, path, helpers)
    files = ", ".join(sorted({each.name for each in found.values()}))
    notes = [f"The reference uses {', '.join(found)}, which it lacks. That code is copied from {files}."]
    calls = read_workloads(workloads, problem) if workloads else []
    return Import(problem, Reference(source, own.entry), calls, (workloads or path).parent, chosen, notes * bool(found))


@dataclass
class Import:
    problem: Problem
    reference: Reference
    workloads: Sequence[Workload] = ()
    beside: Path = Path()
    """The folder of the workloads' file."""
    chosen: Mapping[str, range] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    examples: Workload | None = None
    """Values of the scalars, in the place of workloads."""
    values: Mapping[str, str] = field(default_factory=dict)
    """By input, what the user says that it holds."""
    _heavy: bool = False

    def draft(self, scratch: Path) -> Draft:
        """The first that works, from the one that serves the most calls. Otherwise the first one's error is raised."""
        binding = Binding.of(self.problem, self.reference)
        inputs = Inputs(self.problem, binding, [self.examples] if self.examples else self.workloads, self.values)
        axes = sort_axes(self.problem, inputs.tensors, self.workloads, self.chosen)
        given = {
            name: inputs.tensor(name, axes) if name in inputs.tensors else inputs.scalar(name, axes)
            for name, each in self.problem.inputs.items()
            if each.shape is None or name in inputs.tensors
        }
        first = self._begun(binding, axes, {name: each for name, each in given.items() if each})
        first.notes += inputs.notes
        axes.per_workload = any(each.values == "ws.Recorded()" for each in first.tensors.values())
        for each in first.tensors.values():
            if (each.values or "").startswith("ws.Requests") and (pages := first.tensors.get("kv_indices")):
                axes.constraints.append(f"{each.shape[0]} <= {pages.shape[0]} * page_size")
        errors = []
        for narrow in (lambda *_: None, *self._narrowings(first, axes)):
            draft, own = copy.deepcopy((first, axes))
            narrow(draft, own)
            try:
                with trials.within_free_memory() if sys.platform == "linux" else contextlib.nullcontext():
                    return self._finished(draft, own, inputs.fixed, scratch)
            except InputError as error:
                errors.append(Unfinished(error, draft.source()))
                if self._heavy:
                    break
        raise errors[0]

    def _begun(self, binding: Binding, axes: Axes, inputs: dict) -> Draft:
        problem = self.problem
        function, wrapper = binding.function({*inputs, *axes.names})
        title = f"{problem.name}: {problem.description}" if problem.description else problem.name
        draft = Draft(title, self.reference.source.rstrip() + wrapper, function, inputs=inputs, notes=[*self.notes])
        draft.comments = {name: each.description or "" for name, each in {**problem.outputs, **problem.inputs}.items()}
        if problem.custom_inputs_entrypoint:
            draft.options["custom_inputs"] = (
                f"lambda known: {problem.custom_inputs_entrypoint}(known, torch.device('cpu'))"
            )
        kinds = {each.dtype for each in draft.tensors.values() if len(each.shape) > 1 and "float" in each.dtype}
        if re.search(r"matmul|einsum|bmm|linear|\w @ ", self.reference.source) and not kinds & {"float32", "float64"}:
            draft.options["products"] = "torch.float16" if "float16" in kinds else "torch.bfloat16"
        return draft

    def _narrowings(self, draft: Draft, axes: Axes) -> Iterator[Callable[[Draft, Axes], None]]:
        """A reference may need more of a call than its definition says."""

        def required(draft: Draft, _: Axes) -> None:
            for each in draft.tensors.values():
                each.flags.discard("optional")

        def tied(name: str, expression: str) -> Callable[[Draft, Axes], None]:
            def narrow(draft: Draft, axes: Axes) -> None:
                del axes.ranges[name]
                axes.derived[name] = expression
                axes.notes.append(f"The reference does not work for every {name}. It is taken to be {expression}.")

            return narrow

        def per_workload(draft: Draft, axes: Axes) -> None:
            axes.per_workload = True

        if any("optional" in each.flags for each in draft.tensors.values()):
            yield required
        if self.workloads:
            yield per_workload
            return
        rows, *others = axes.ranges or [""]
        for name in (name for name in others if name not in self.chosen):
            yield from (tied(name, each) for each in (rows, f"{rows} + 1", str(axes.ranges[name][0])))

    def _finished(self, draft: Draft, axes: Axes, fixed: Mapping[str, object], scratch: Path) -> Draft:
        if self.workloads:
            add_workloads(draft, axes, self.workloads, self.beside, scratch)
            axes.constraints += [] if axes.per_workload else size_limits(draft, axes, self.workloads)
        if axes.constraints:
            draft.options["constraints"] = repr(axes.constraints)
        self._fit_ranges(draft, axes)
        draft.notes += axes.notes
        if axes.per_workload:
            draft.notes.append("Only the workloads' own sizes are known to be valid, so each is compiled on its own.")
        self._heavy = trials.is_heavy(contract := trials.load(draft))
        buffers = add_outputs(draft, self.problem, axes, list(trials.samples(contract, _SAMPLES)))
        if self.problem.outputs:
            named = (
                f"{self.problem.name!r},\n    {list(self.problem.inputs)},\n    {buffers},\n    fixed={dict(fixed)},"
            )
            draft.options["definition"] = f"ws.Definition(\n    {named}\n)"
        trials.rehearse(trials.load(draft))
        return draft

    def _fit_ranges(self, draft: Draft, axes: Axes) -> None:
        """A guessed range shrinks until its largest call is quick to check."""
        given = {*self.chosen, *(self.workloads[0].axes if self.workloads else ())}
        guessed = [name for name in axes.ranges if name not in given]
        while True:
            draft.axes = axes.sources()
            contract = trials.load(draft)
            sizes = [contract.moved_bytes(case) for case in contract.cases]
            wide = [name for name in guessed if axes.ranges[name][-1] > USUAL_SHORT]
            # The weights are as large in every call. A long axis is at its largest in all, so then everything counts.
            steady = 0 if conventions.named(conventions.LONG_AXIS, wide) else min(sizes)
            if not wide or max(sizes) - steady <= _USUAL_BYTES:
                break
            widest = max(wide, key=lambda name: axes.ranges[name][-1])
            axes.ranges[widest] = range(axes.ranges[widest][0], axes.ranges[widest][-1] // 2 + 1)
        if guessed:
            ranges = ", ".join(f"{name} from {axes.ranges[name][0]} to {axes.ranges[name][-1]}" for name in guessed)
            draft.notes.append(f"No workload gives the sizes, so the kernel is checked for {ranges}.")
