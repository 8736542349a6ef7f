"""The mistakes that an optimizing model makes, as edits of a kernel's source.

An edit must fit the type of what it changes. So a kernel is first traced with a probe around each expression, which
notes what the expression was: a pointer, a tensor, a vector, a run-time number, or plain Python.
"""

import ast
import builtins
import contextlib
import importlib
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.bundle.compiler import Request
from warpsmith.targets.library import device_library

Types = Mapping[str, str]
"""By an expression's place in the source: `Int64`, `vector Float32`, `gmem BFloat16` and so on.

A tensor is `tensor gmem Float32`, followed by `strided` if it has a run-time stride.
"""
KERNEL = "kernel"  # in place of a module's name
_PROBED = (ast.BinOp, ast.Call, ast.Compare, ast.Subscript, ast.Name, ast.Attribute)
_SPECIAL = ("range", "range_constexpr", "const_expr", "elect_one")  # the DSL knows these by their text
_PRELUDE = """
import cutlass
import cutlass.cute as cute

def _rounded(x):
    return x.to(cutlass.BFloat16).to(cutlass.Float32)


def _truncated(x):
    from warpsmith.kernels.helpers import pack, scalars
    return pack([(each.bitcast(cutlass.Int32) & -65536).bitcast(cutlass.Float32) for each in scalars(x)])


def _plus_nothing(x, other):
    return (x.to(cutlass.Float32) + 0.0 * other.to(cutlass.Float32)).to(x.dtype)


def _narrowed(x, index):
    # As x, but the offset of that index into its first mode wraps at 32 bits.
    offset = index * x.stride[0]
    error = cutlass.Int64(cutlass.Int32(offset)) - offset
    address = x.iterator.toint() + error * (x.element_type.width // 8)
    return cute.make_tensor(cute.make_ptr(x.element_type, address, x.memspace, assumed_align=16), x.layout)
"""


class Mistake(NamedTuple):
    name: str
    """Function, operator, and the code before and after. It does not change when lines move."""
    operator: str
    place: str
    module: str
    source: str
    """Of that module."""


@contextlib.contextmanager
def _imported_anew(modules: Iterable[str]) -> Iterator[None]:
    """A compile leaves its versions of these imported, which the next compile in this process must not meet."""
    finders, names = list(sys.meta_path), [*modules, *device_library()]

    def forget() -> None:
        for name in names:
            package, _, leaf = name.rpartition(".")
            vars(importlib.import_module(package)).pop(leaf, None)
            sys.modules.pop(name, None)

    forget()
    try:
        yield
    finally:
        sys.meta_path[:] = finders
        forget()


def traced_types(request: Request, shared: Mapping[str, str]) -> dict[str, str]:
    """Of the kernel and of these modules that it imports. It compiles them in this process."""
    import cutlass
    import cutlass.cute as cute

    from warpsmith.bundle.job import build

    found: dict[str, str] = {}

    def probe(place: str, value: Any) -> Any:
        if isinstance(value, cute.TensorSSA):
            found[place] = f"vector {value.dtype.__name__}"
        elif isinstance(value, cute.Tensor) and isinstance(value.iterator, cute.Pointer):
            strided = " strided" * (not cute.is_static(value.layout))
            found[place] = f"tensor {value.memspace.name} {value.element_type.__name__}{strided}"
        elif isinstance(value, cute.Pointer):
            found[place] = f"{value.memspace.name} {value.dtype.__name__}"
        elif isinstance(value, cutlass.Numeric) and not isinstance(value.value, int | float):
            found[place] = type(value).__name__
        else:
            found.setdefault(place, "python")
        return value

    class Probes(ast.NodeTransformer):
        def __init__(self, module: str) -> None:
            self._module = module

        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, ast.FunctionDef):
                node.body = [self.visit(each) for each in node.body]
            elif isinstance(node, ast.Call):
                node.args = [self.visit(each) for each in node.args]
                node.keywords = [self.visit(each) for each in node.keywords]
                if isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Call | ast.BinOp):
                    node.func.value = self.visit(node.func.value)
            elif not isinstance(node, ast.ClassDef | ast.JoinedStr | ast.Attribute):
                self.generic_visit(node)
            loads = isinstance(node, _PROBED) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            if not loads or _callee(node) in _SPECIAL:
                return node
            assert isinstance(node, ast.expr)
            return ast.Call(ast.Name("_probe", ast.Load()), [ast.Constant(_place(self._module, node)), node], [])

    def probed(module: str, source: str) -> str:
        tree = ast.parse(source)
        tree.body = [Probes(module).visit(each) if isinstance(each, ast.FunctionDef) else each for each in tree.body]
        return ast.unparse(tree)

    modules = request.modules | {module: probed(module, source) for module, source in shared.items()}
    request = replace(request, source=probed(KERNEL, request.source), modules=modules)
    vars(builtins)["_probe"] = probe
    with tempfile.TemporaryDirectory() as folder, _imported_anew(modules):
        reply = build(asdict(request) | {"memory_bytes": 0}, Path(folder))
    assert "ptx" in reply, reply
    return found


def mistakes_in(module: str, source: str, types: Types, usual: Mapping[str, float]) -> list[Mistake]:
    """`usual` has the value that each run-time scalar, and each buffer's first element, has in the first timed case."""
    found, seen, lines = [], Counter[str](), source.splitlines(keepends=True)

    def type_of(node: ast.AST) -> str:
        return types.get(_place(module, node), "") if isinstance(node, ast.expr) else ""

    def offset(line: int | None, column: int | None) -> int:
        return sum(map(len, lines[: (line or 1) - 1])) + (column or 0)

    for function in (each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)):
        # A launcher can only build in a stride, or another run-time value.
        operators = {"fold": fold} if function.name == "launch" else OPERATORS
        for node in ast.walk(function):
            for operator, edits in operators.items():
                for old, new in edits(node, type_of, usual):
                    name = f"{function.name}: {operator}: {ast.unparse(old)[:70]} => {new[:70]}"
                    seen[name] += 1
                    start, end = offset(old.lineno, old.col_offset), offset(old.end_lineno, old.end_col_offset)
                    place = next(_place(module, each) for each in ast.walk(old) if type_of(each))
                    edited = source[:start] + new + source[end:] + _PRELUDE
                    found.append(Mistake(name + f" #{seen[name]}" * (seen[name] > 1), operator, place, module, edited))
    return found


def _place(module: str, node: Any) -> str:
    return f"{module}:{node.lineno}:{node.col_offset}:{node.end_lineno}:{node.end_col_offset}"


def _callee(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _is(node: ast.AST, operation: type[ast.operator]) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operation)


def _replaced(within: ast.expr, old: ast.expr, new: str) -> str:
    return re.sub(rf"(?<![\w.]){re.escape(ast.unparse(old))}(?!\w)", lambda _: new, ast.unparse(within), count=1)


TypeOf = Callable[[ast.AST], str]
Edits = Iterator[tuple[ast.expr, str]]
text = ast.unparse


def _coordinate(node: Any) -> list[Any]:
    return getattr(node.slice, "elts", [node.slice]) if isinstance(node, ast.Subscript) else node.args[1:]


def _indexing(node: Any, type_of: TypeOf) -> tuple[Any, list[Any]]:
    """Of `tensor[i, j]` or `at(tensor, i, j)`: the tensor, and the indices that are known only at run time."""
    tensor = node.value if isinstance(node, ast.Subscript) else node.args[0] if _callee(node) == "at" else None
    if not tensor or not type_of(tensor).startswith("tensor"):
        return None, []
    return tensor, [each for each in _coordinate(node) if type_of(each) in ("Int32", "Int64")]


def _one_further(index: Any) -> str:
    """A term `i * pitch` moves by a whole pitch."""
    return f"({text(index.left)} + 1) * ({text(index.right)})" if _is(index, ast.Mult) else f"({text(index)} + 1)"


def _offsets(address: Any, type_of: TypeOf) -> list[Any]:
    """The run-time indices into a tensor, or the terms `index * pitch` of a pointer sum."""
    terms = _indexing(address, type_of)[1]
    while _is(address, ast.Add):
        address, term = address.left, address.right
        terms += [term] * bool(_is(term, ast.Mult) and type_of(term))
    return terms


def _loaded_from(node: Any, type_of: TypeOf) -> Any:
    """The global pointer of `load(pointer, 1)[0]`, or the global tensor of an element `tensor[i]`."""
    if not isinstance(node, ast.Subscript) or " " in type_of(node) or not type_of(node):
        return None
    source = node.value.args[0] if _is_load(node.value) else node.value  # type: ignore[attr-defined]
    return source if "gmem" in type_of(source) else None


def _is_load(node: Any) -> bool:
    """By the helper, and not by a tensor's method."""
    return _callee(node) == "load" and bool(node.args)


def narrow(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """A 64-bit offset to 32 bits, and a 32-bit offset or a loaded index to 16."""
    if _is(node, ast.Add) and type_of(node).startswith("gmem") and _is(node.right, ast.Mult):
        if type_of(node.right) == "Int64":
            yield node.right, f"cutlass.Int32({text(node.right)})"
        elif type_of(node.right) == "Int32" and not re.search("lane|thread", text(node.right)):  # those are small
            yield node.right, f"cutlass.Int32(cutlass.Int16({text(node.right)}))"
    tensor, indices = _indexing(node, type_of)
    if indices and type_of(tensor).endswith("strided") and indices[0] is _coordinate(node)[0]:
        yield node, _replaced(node, tensor, f"_narrowed({text(tensor)}, {text(indices[0])})")
    if _loaded_from(node, type_of) and type_of(node) in ("Int32", "Int64"):
        narrower = "Int16" if type_of(node) == "Int32" else "Int32"
        yield node, f"cutlass.{type_of(node)}(cutlass.{narrower}({text(node)}))"


def fold(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """A run-time value becomes what it is in the timed case."""
    if isinstance(node, ast.Name | ast.Attribute) and type_of(node) == "Int64":
        if (name := text(node).rpartition(".")[2]) in usual:
            yield node, f"cutlass.Int64({usual[name]})"
    if source := _loaded_from(node, type_of):
        word = re.sub("^[gm](?=[A-Z])", "", text(source).split()[0].rpartition(".")[2]).lower()
        if names := [name for name in usual if name in (word, f"{word}s") or name.endswith(f"_{word}")]:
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
    if _callee(node) == "load_row" and type_of(node):
        yield node, f"[*map(cute.zeros_like, {text(node)})]"
    if isinstance(node, ast.Subscript) and _indexing(node, type_of)[0] and " " not in type_of(node) and type_of(node):
        yield node, f"cutlass.{type_of(node)}(0)"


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
    if _is_load(node) and type_of(node.args[0]) in ("gmem BFloat16", "gmem Float32"):
        for index in _offsets(node.args[0], type_of)[: 1 if _callee(node.args[0]) == "at" else None]:
            yield node, f"_plus_nothing({text(node)}, {_replaced(node, index, _one_further(index))})"
    if _callee(node) == "load_row" and isinstance(node.args[0], ast.Subscript) and type_of(node.args[0]):
        row = _coordinate(node.args[0])[0]
        yield node, f"[*map(_plus_nothing, {text(node)}, {_replaced(node, row, _one_further(row))})]"


def skip_write(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    if isinstance(node, ast.Expr) and _callee(node.value) in (
        "store",
        "store_row",
        "send",
        "store_async",
        "store_to_peer",
    ):
        if type_of(node.value):
            yield node.value, "pass"


def round_early(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    """A sum to BF16 before it is used, or a result towards zero."""
    sums = ("lane_sum", "tree_sum", "transposed_sum", "fused_dot", "fma", "sum", "total", "receive_sum", "sum_vectors")
    if _callee(node) in sums and type_of(node).endswith("Float32"):
        yield node, f"_rounded({text(node)})"
    if _callee(node) == "store" and [*map(type_of, node.args)] == ["gmem BFloat16", "vector Float32"]:
        yield node.args[1], f"_truncated({text(node.args[1])})"
    if _callee(node) == "store_row" and isinstance(node.args[1], ast.ListComp) and type_of(node.args[1].elt):
        yield node.args[1].elt, f"_truncated({text(node.args[1].elt)})"


def off_by_one(node: Any, type_of: TypeOf, usual: Mapping[str, float]) -> Edits:
    others = {ast.Lt: "<=", ast.Gt: ">=", ast.GtE: ">", ast.LtE: "<"}
    if isinstance(node, ast.Compare) and type_of(node) == "Boolean" and type(node.ops[0]) in others:
        if "Float32" not in (type_of(node.left), type_of(node.comparators[0])):
            yield node, f"({text(node.left)}) {others[type(node.ops[0])]} ({text(node.comparators[0])})"
    if (_is(node, ast.Sub) or _is(node, ast.Add)) and text(node.right) == "1" and type_of(node) in ("Int32", "Int64"):
        yield node, f"({text(node.left)})"
    if _is(node, ast.Add) and " " in type_of(node) and "vector" not in type_of(node) and _is(node.right, ast.Mult):
        yield node.right, _one_further(node.right)
    for index in _indexing(node, type_of)[1]:
        yield node, _replaced(node, index, _one_further(index))


OPERATORS = {
    each.__name__.replace("_", " "): each
    for each in (narrow, fold, drop_mask, drop_load, cap_loop, multiply_by_zero, skip_write, round_early, off_by_one)
}
