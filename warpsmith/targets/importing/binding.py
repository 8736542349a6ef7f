"""Which of a definition's inputs and axes each parameter of its reference gets. Their names often differ."""

import re
from dataclasses import dataclass

from warpsmith.errors import InputError
from warpsmith.targets.importing.formats import Problem
from warpsmith.targets.importing.reference_source import Reference

WRAPPER = "reference_by_name"


@dataclass
class Binding:
    reference: Reference
    arguments: dict[str, str]
    """By parameter, the source of what it gets."""

    @classmethod
    def of(cls, problem: Problem, reference: Reference) -> "Binding":
        parameters, inputs = reference.parameters, list(problem.inputs)
        if reference.entry.name == "run" and len(parameters) == len(inputs) and not set(parameters) & set(inputs):
            return cls(reference, dict(zip(parameters, inputs, strict=True)))
        names = {each.param: name for name, each in problem.inputs.items() if each.param}
        names |= {name.lower(): name for name in inputs} | {name: name for name in inputs}
        found = {each: names[each] for each in parameters if each in names}
        found = {each: name for each, name in found.items() if each == name or name not in parameters}
        left = [name for name in inputs if name not in found.values()]
        for parameter in (each for each in parameters if each not in found):
            if parameter in problem.axes:
                found[parameter] = parameter
            elif parameter in reference.defaults:
                continue
            elif parameter.endswith("kv_cache") and {"k_cache", "v_cache"} <= set(left):
                found[parameter], left = "(k_cache, v_cache)", [each for each in left if each[1:] != "_cache"]
            elif "workspace" in parameter or not reference.reads(parameter):
                found[parameter] = "None"
            elif left:
                found[parameter] = left.pop(0)
            else:
                raise InputError(f"the reference takes {parameter}, which is none of the inputs or axes")
        keywords = {name: name for name in left if reference.reads(name)}
        return cls(reference, {**{each: found[each] for each in parameters if each in found}, **keywords})

    def parameter_of(self, name: str) -> str | None:
        """None if the reference makes no use of that input."""
        takers = (each for each, source in self.arguments.items() if re.search(rf"\b{name}\b", source))
        return next((each for each in takers if self.reference.reads(each)), None)

    def give(self, name: str, source: str) -> None:
        """In that input's place."""
        self.arguments = {each: re.sub(rf"\b{name}\b", source, given) for each, given in self.arguments.items()}

    def leave_out(self, name: str) -> None:
        required = set(self.reference.parameters) - self.reference.defaults.keys()
        self.arguments = {each: given for each, given in self.arguments.items() if given != name or each in required}
        self.give(name, "None")

    def function(self, names: set[str]) -> tuple[str, str]:
        """The name of one that takes those of `names` that it needs, and its source unless it is the entry point."""
        entry, by_place = self.reference.entry.name, [each.arg for each in self.reference.entry.args.posonlyargs]
        plain = {each: each for each in self.reference.parameters if each in names}
        if self.arguments == plain and not by_place:
            return entry, ""
        taken = dict.fromkeys(
            name for each in self.arguments.values() for name in re.findall(r"\w+", each) if name in names
        )
        call = "".join(
            f"        {f'{each}=' * (each not in by_place)}{given},\n" for each, given in self.arguments.items()
        )
        return WRAPPER, f"\n\n\ndef {WRAPPER}({', '.join(taken)}):\n    return {entry}(\n{call}    )"
