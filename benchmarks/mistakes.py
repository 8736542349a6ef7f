"""The mistakes that an optimizing model makes, as edits of a kernel's source.

An edit must fit the type of what it changes. So a kernel is first traced with a probe around each expression, which
notes what the expression was: a pointer, a vector, a run-time number, or plain Python.
"""

import ast
import builtins
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.bundle.compiler import Request

Types = Mapping[str, str]
"""By an expression's place in the source: `Int64`, `vector Float32`, `gmem BFloat16` and so on."""
_PROBED = (ast.BinOp, ast.Call, ast.Compare, ast.Subscript, ast.Name, ast.Attribute)
_SPECIAL = ("range", "range_constexpr", "const_expr", "elect_one")  # the DSL knows these by their text
_PRELUDE = """

def _rounded(x):
    return x.to(cutlass.BFloat16).to(cutlass.Float32)


def _truncated(x):
    from warpsmith.kernels.helpers import pack, scalars
    return pack([(each.bitcast(cutlass.Int32) & -65536).bitcast(cutlass.Float32) for each in scalars(x)])


def _plus_nothing(x, other):
    return (x.to(cutlass.Float32) + 0.0 * other.to(cutlass.Float32)).to(x.dtype)
"""


class Mistake(NamedTuple):
    name: str
    """Function, operator, and the code before and after. It does not change when lines move."""
    operator: str
    place: str
    source: str


def traced_types(request: Request) -> dict[str, str]:
    """Compiles it in this process."""
    import cutlass
    import cutlass.cute as cute

    from warpsmith.bundle.job import build

    found: dict[str, str] = {}

    def probe(place: str, value: Any) -> Any:
        if isinstance(value, cute.TensorSSA):
            found[place] = f"vector {value.dtype.__name__}"
        elif isinstance(value, cute.Pointer):
            found[place] = f"{value.memspace.name} {value.dtype.__name__}"
        elif isinstance(value, cutlass.Numeric) and not isinstance(value.value, int | float):
            found[place] = type(value).__name__
        else:
            found.setdefault(place, "python")
        return value

    class Probes(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, ast.FunctionDef):
                node.body = [self.visit(each) for each in node.body]
            elif isinstance(node, ast.Call):
                node.args = [self.visit(each) for each in node.args]
                if isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Call | ast.BinOp):
                    node.func.value = self.visit(node.func.value)
            elif not isinstance(node, ast.ClassDef | ast.JoinedStr | ast.Attribute):
                self.generic_visit(node)
            loads = isinstance(node, _PROBED) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            if not loads or _callee(node) in _SPECIAL:
                return node
            assert isinstance(node, ast.expr)
            return ast.Call(ast.Name("_probe", ast.Load()), [ast.Constant(_place(node)), node], [])

    tree = ast.parse(request.source)
    tree.body = [Probes().visit(each) if isinstance(each, ast.FunctionDef) else each for each in tree.body]
    vars(builtins)["_probe"] = probe
    with tempfile.TemporaryDirectory() as folder:
        reply = build(asdict(request) | {"source": ast.unparse(tree), "memory_bytes": 0}, Path(folder))
    assert "ptx" in reply, reply
    return found


def mistakes_in(source: str, types: Types, usual: Mapping[str, float]) -> list[Mistake]:
    """`usual` has the value that each run-time scalar, and each buffer's first element, has in the first timed case."""
    found, seen, lines = [], Counter[str](), source.splitlines(keepends=True)

    def type_of(node: ast.AST) -> str:
        return types.get(_place(node), "") if isinstance(node, ast.expr) else ""

    def offset(line: int | None, column: int | None) -> int:
        return sum(map(len, lines[: (line or 1) - 1])) + (column or 0)

    for function in (each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)):
        for node in ast.walk(function) if function.name != "launch" else ():
            for operator, edits in OPERATORS.items():
                for old, new in edits(node, type_of, usual):
                    name = f"{function.name}: {operator}: {ast.unparse(old)[:70]} => {new[:70]}"
                    seen[name] += 1
                    start, end = offset(old.lineno, old.col_offset), offset(old.end_lineno, old.end_col_offset)
                    place = next(_place(each) for each in ast.walk(old) if type_of(each))
                    edited = source[:start] + new + source[end:] + _PRELUDE
                    found.append(Mistake(name + f" #{seen[name]}" * (seen[name] > 1), operator, place, edited))
    return found


def _place(node: Any) -> str:
    return f"{node.lineno}:{node.col_offset}:{node.end_lineno}:{node.end_col_offset}"


def _callee(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _is(node: ast.AST, operation: type[ast.operator]) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operation)


def _replaced(within: ast.expr, old: ast.expr, new: str) -> str:
    return ast.unparse(within).replace(ast.unparse(old), new, 1)


TypeOf = Callable[[ast.AST], str]
Edits = Iterator[tuple[ast.expr, str]]
text = ast.unparse


def _scaled_indices(pointer: Any, type_of: TypeOf) -> list[Any]:
    """The terms `index * pitch` of a pointer sum."""
    terms: list[Any] = []
    while _is(pointer, ast.Add):
        pointer, terms = pointer.left, [*terms, pointer.right]
    return [term for term in terms if _is(term, ast.Mult) and type_of(term)]


def narrow(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """A 64-bit offset to 32 bits, and a 32-bit offset or a loaded index to 16."""
    if _is(node, ast.Add) and type_of(node).startswith("gmem") and _is(node.right, ast.Mult):
        if type_of(node.right) == "Int64":
            yield node.right, f"cutlass.Int32({text(node.right)})"
        elif type_of(node.right) == "Int32" and not re.search("lane|thread", text(node.right)):  # those are small
            yield node.right, f"cutlass.Int32(cutlass.Int16({text(node.right)}))"
    if isinstance(node, ast.Subscript) and _callee(node.value) == "load" and type_of(node) in ("Int32", "Int64"):
        if type_of(node.value.args[0]).startswith("gmem"):  # type: ignore[attr-defined]
            yield (
                node,
                f"cutlass.{type_of(node)}(cutlass.{'Int16' if type_of(node) == 'Int32' else 'Int32'}({text(node)}))",
            )


def fold(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """A run-time value becomes what it is in the timed case."""
    if isinstance(node, ast.Name | ast.Attribute) and type_of(node) == "Int64":
        if (name := text(node).rpartition(".")[2]) in usual:
            yield node, f"cutlass.Int64({usual[name]})"
    if isinstance(node, ast.Subscript) and _callee(node.value) == "load" and type_of(node):
        pointer = node.value.args[0]  # type: ignore[attr-defined]
        word = text(pointer).split()[0].rpartition(".")[2].removeprefix("g").lower()
        names = [name for name in usual if name == word or name.endswith(f"_{word}")]
        if names and type_of(pointer).startswith("gmem"):
            yield node, f"cutlass.{type_of(node)}({usual[names[0]]})"


def drop_mask(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    if isinstance(node, ast.If) and type_of(node.test) == "Boolean" and not _is(node.test, ast.BitAnd):
        yield node.test, "cutlass.const_expr(True)"
    if _is(node, ast.BitAnd) and type_of(node) == "Boolean":
        yield from ((node, f"({text(side)})") for side in (node.left, node.right))
    if _callee(node) in ("min", "max") and type_of(node) in ("Int32", "Int64"):
        yield node, f"({text(node.args[0])})"
    if _callee(node) == "select_" and type_of(node.args[0]) == "Boolean":
        yield node, f"({text(node.args[1])})"


def drop_load(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    if _callee(node) == "load" and type_of(node):
        yield node, f"cute.zeros_like({text(node)})"


def cap_loop(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """To one turn, or to as many as a short context needs."""
    if isinstance(node, ast.For) and _callee(loop := node.iter) in ("range", "range_constexpr"):
        bounds = [text(each) for each in loop.args]  # type: ignore[attr-defined]
        start, stop, step = ("0", *bounds, "1") if len(bounds) == 1 else (*bounds, "1")[:3]
        varies = type_of(loop.args[len(bounds) > 1]) not in ("python", "")  # type: ignore[attr-defined]
        if any(type_of(each) for each in ast.walk(loop)):
            for turns in (1, 4) if varies else (1,):
                least = "cutlass.min" if _callee(loop) == "range" else "min"
                yield loop, f"{text(loop.func)}({start}, {least}({stop}, {start} + {turns} * ({step})), {step})"  # type: ignore[attr-defined]


def multiply_by_zero(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """In place of a select, or of not reading the next row at all."""
    if _callee(node) == "select_" and any(type_of(each) == "Float32" for each in node.args[1:]):
        condition, chosen, other = map(text, node.args)
        yield node, f"(({chosen}) * cutlass.Float32({condition}) + ({other}) * (1 - cutlass.Float32({condition})))"
    if _callee(node) == "where" and type_of(node):
        yield node, f"({text(node.args[2])})"
    if _callee(node) == "load" and type_of(node.args[0]) in ("gmem BFloat16", "gmem Float32"):
        for term in _scaled_indices(node.args[0], type_of):
            beyond = _replaced(node, term, f"({text(term.left)} + 1) * ({text(term.right)})")
            yield node, f"_plus_nothing({text(node)}, {beyond})"


def skip_write(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    if isinstance(node, ast.Expr) and _callee(node.value) in ("store", "send", "post", "store_to_peer"):
        if type_of(node.value):
            yield node.value, "pass"


def round_early(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """A sum to BF16 before it is used, or a result towards zero."""
    sums = ("lane_sum", "tree_sum", "transposed_sum", "fused_dot", "fma", "sum", "total")
    if _callee(node) in sums and type_of(node).endswith("Float32"):
        yield node, f"_rounded({text(node)})"
    if _callee(node) == "store" and (type_of(node.args[0]), type_of(node.args[1])) == (
        "gmem BFloat16",
        "vector Float32",
    ):
        yield node.args[1], f"_truncated({text(node.args[1])})"


def off_by_one(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    others = {ast.Lt: "<=", ast.Gt: ">=", ast.GtE: ">", ast.LtE: "<"}
    if isinstance(node, ast.Compare) and type_of(node) == "Boolean" and type(node.ops[0]) in others:
        if "Float32" not in (type_of(node.left), type_of(node.comparators[0])):
            yield node, f"({text(node.left)}) {others[type(node.ops[0])]} ({text(node.comparators[0])})"
    if (_is(node, ast.Sub) or _is(node, ast.Add)) and text(node.right) == "1" and type_of(node) in ("Int32", "Int64"):
        yield node, f"({text(node.left)})"
    if _is(node, ast.Add) and " " in type_of(node) and "vector" not in type_of(node) and _is(node.right, ast.Mult):
        yield node.right, f"({text(node.right.left)} + 1) * ({text(node.right.right)})"


OPERATORS = {
    each.__name__.replace("_", " "): each
    for each in (narrow, fold, drop_mask, drop_load, cap_loop, multiply_by_zero, skip_write, round_early, off_by_one)
}
