"""What every device function needs while the DSL traces it: its caller's source line, and the types of its values."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeAlias, TypeVar

from cutlass import Int32
from cutlass._mlir import ir
from cutlass._mlir_helpers.op import dsl_user_op, loc_transform

Index: TypeAlias = Int32 | int
"""An integer that is known either at run time or while tracing."""
Location: TypeAlias = ir.Location | None
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def at_call_site(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes findings and profiles name the line that calls `function`.

    A function that builds MLIR operations itself takes a keyword `loc`, and passes it on to them.
    """
    call: Callable[..., _Result] = function
    parameters = inspect.signature(function).parameters.values()
    takes_loc = any(each.name == "loc" or each.kind is each.VAR_KEYWORD for each in parameters)

    def located(*arguments: object, loc: Location = None, ip: object = None, **options: object) -> _Result:
        with loc_transform(lambda _: loc):
            return call(*arguments, **options, **({"loc": loc} if takes_loc else {}))

    return functools.wraps(function)(dsl_user_op(located))
