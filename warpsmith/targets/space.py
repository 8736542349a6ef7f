"""A target's space.toml: its tunable parameters and their constraints. A model may have written it."""

import ast
import functools
import itertools
import keyword
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic
import simpleeval

from warpsmith.errors import InputError, unknown
from warpsmith.schema import line_of, parse_toml

Value = bool | int | float | str
Config = dict[str, Value]
MAX_CONFIGS = 100_000

_OPERATORS = {
    kind: function
    for kind, function in simpleeval.DEFAULT_OPERATORS.items()
    if kind not in (ast.Pow, ast.LShift)  # these could make numbers too large to compute
}
_PARSING = threading.Lock()  # in Python 3.11, threads that parse at once break each other


@functools.cache
def _parsed(constraint: str) -> ast.AST:
    with _PARSING:
        return simpleeval.SimpleEval.parse(constraint)


class Parameter(pydantic.BaseModel, extra="forbid", frozen=True, strict=True):
    values: list[Value] = pydantic.Field(min_length=1, max_length=64)
    default: Value
    about: str = ""

    def allows(self, value: object) -> bool:
        return any(type(value) is type(allowed) and value == allowed for allowed in self.values)


class Space(pydantic.BaseModel, extra="forbid", frozen=True, strict=True):
    parameters: dict[str, Parameter] = {}
    constraints: list[str] = []
    """Python expressions over the parameters and the case's dimensions."""

    @property
    def defaults(self) -> Config:
        return {name: parameter.default for name, parameter in self.parameters.items()}

    def configs(self) -> Iterator[Config]:
        for values in itertools.product(*(parameter.values for parameter in self.parameters.values())):
            yield dict(zip(self.parameters, values, strict=True))

    def broken_constraint(self, config: Mapping[str, Value], dims: Mapping[str, int]) -> str | None:
        evaluator = simpleeval.SimpleEval(_OPERATORS, {"min": min, "max": max}, {**dims, **config})
        for constraint in self.constraints:
            try:
                if not evaluator.eval(constraint, _parsed(constraint)):
                    return constraint
            except ZeroDivisionError:
                return constraint
            except simpleeval.NameNotDefined as error:
                raise InputError(f"constraint {constraint!r}: {unknown('name', error.name, evaluator.names)}") from None
            except Exception as error:
                raise InputError(f"constraint {constraint!r}: {error}") from None
        return None

    def misfit(self, config: Mapping[str, Value], dims: Mapping[str, int]) -> str | None:
        """Why that configuration is not in the space."""
        for name, value in config.items():
            if name not in self.parameters:
                return unknown("parameter", name, self.parameters)
            if not self.parameters[name].allows(value):
                return f"{name} is {value!r}, and space.toml allows {self.parameters[name].values}"
        return (broken := self.broken_constraint(config, dims)) and f"that breaks the constraint {broken!r}"

    def resolve(self, tuned: Mapping[str, Any], dims: Mapping[str, int]) -> Config:
        """The tuned values that this space still allows, and the defaults for the rest.

        For dimensions that neither suits, as another model's may be, it is the first configuration that does.
        """
        kept = {name: tuned[name] for name, parameter in self.parameters.items() if parameter.allows(tuned.get(name))}
        choices = itertools.chain([self.defaults | kept, self.defaults], self.configs())
        return next((config for config in choices if not self.broken_constraint(config, dims)), self.defaults)


def parse_space(text: str, where: str, shapes: Iterable[Mapping[str, int]]) -> Space:
    """The defaults must hold for each of `shapes`. Errors start with `where` and a line."""

    def fail(message: str, *words: object) -> InputError:
        return InputError(f"{where}:{line_of(text, words)}: {message}")

    space = parse_toml(text, where, Space)
    if math.prod(len(parameter.values) for parameter in space.parameters.values()) > MAX_CONFIGS:
        raise fail(f"the space has more than {MAX_CONFIGS} configurations")
    for dims in shapes:
        for name, parameter in space.parameters.items():
            if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_") or name in dims:
                raise fail(f"{name!r} cannot name a parameter: it must be an identifier that no dimension has", name)
            if not parameter.allows(parameter.default):
                raise fail(f"the default of {name} is not among its values", "parameters", name, "default")
        try:
            broken = space.broken_constraint(space.defaults, dims)
        except InputError as error:
            raise fail(str(error), "constraints") from None
        if broken:
            raise fail(f"the defaults break the constraint {broken!r} at {dict(dims)}", broken)
    return space
