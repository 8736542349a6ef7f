"""Inline PTX, for the instructions that the DSL does not offer in the form that a kernel needs.

`cute.arch.inline_ptx` cannot mark an instruction as pure, and copies each FP32 operand with a `mov` of its own.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64, Numeric
from cutlass._mlir.dialects import llvm
from cutlass.cute import Pointer

from warpsmith.kernels.tracing import Location, at_call_site

_CONSTRAINTS = {Float32: "f", Int64: "l"}


@at_call_site
def asm(
    code: str,
    results: Sequence[type[Numeric]],
    *operands: Numeric | Pointer | int,
    pure: bool = False,
    loc: Location = None,
) -> list[Numeric]:
    """$0, $1, ... are the results, then the operands. A pointer goes in as its address.

    The compiler may move, merge or drop `pure` code. Any other keeps its order among memory accesses.
    """
    values = [x.toint() if isinstance(x, Pointer) else Int32(x) if isinstance(x, int) else x for x in operands]
    rules = [f"={_CONSTRAINTS.get(kind, 'r')}" for kind in results] + [_CONSTRAINTS.get(type(x), "r") for x in values]
    constraints = ",".join(rules if pure else [*rules, "~{memory}"])
    types = [kind.mlir_type for kind in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    made = llvm.inline_asm(
        returned, [x.ir_value() for x in values], code, constraints, has_side_effects=not pure, loc=loc
    )
    if len(types) < 2:
        return [kind(made) for kind in results]
    return [kind(llvm.extractvalue(kind.mlir_type, made, [i], loc=loc)) for i, kind in enumerate(results)]


def registers(first: int, count: int) -> str:
    """A vector operand of `asm`, such as {$2, $3}."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def vector_access(first: int, count: int) -> tuple[str, str]:
    """The modifier and the operand of a load or store of `count` registers, such as .v2 and {$2, $3}."""
    return (f".v{count}", registers(first, count)) if count > 1 else ("", f"${first}")
