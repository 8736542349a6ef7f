"""Lets a command take several options as one value, so that options which commands share are declared once."""

import functools
import inspect
import math
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warpsmith.errors import InputError


@dataclass(frozen=True)
class Group:
    """A parameter of type `Annotated[T, Group(make)]` stands for the options of `make`, and gets its result."""

    make: Callable[..., Any]
    without: tuple[str, ...] = ()
    """Options that this command does not offer. They keep their defaults."""

    @property
    def parameters(self) -> list[inspect.Parameter]:
        return [each for each in inspect.signature(self.make).parameters.values() if each.name not in self.without]


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with each group's options in the group's place."""
    groups: dict[str, Group] = {}
    flat: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if found := [each for each in typing.get_args(parameter.annotation) if isinstance(each, Group)]:
            groups[parameter.name] = found[0]
        flat += found[0].parameters if found else [parameter]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, value in values.items():  # the ranges of older versions of typer let NaN through
            if isinstance(value, float) and math.isnan(value):
                raise InputError(f"--{name.replace('_', '-')} cannot be nan")
        made = {
            name: group.make(**{each.name: values.pop(each.name) for each in group.parameters})
            for name, group in groups.items()
        }
        command(**values, **made)

    signature = inspect.Signature([each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in flat])
    run.__dict__["__signature__"] = signature
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run
