"""Searches the API of the installed CuTe DSL, which changes faster than models learn it. Nothing is imported."""

import ast
import importlib.util
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from warpsmith.targets.library import device_library

# Where a kernel finds what these files and folders of the `cutlass` package define.
_EXPORTED_AS = {
    "cute/arch": "cute.arch",
    "cute/nvgpu/cpasync": "cute.nvgpu.cpasync",
    "cute/nvgpu/tcgen05": "cute.nvgpu.tcgen05",
    "cute/nvgpu/warp": "cute.nvgpu.warp",
    "cute/nvgpu/common.py": "cute.nvgpu",
    "_mlir_helpers/math.py": "cute.math",
    **{f"cute/{name}.py": "cute" for name in ("algorithm", "atom", "core", "tensor", "tuple", "typing")},
    "memory": "cutlass.memory",
    "pipeline": "cutlass.pipeline",
    "base_dsl/typing.py": "cutlass",
    "base_dsl/ast_helpers.py": "cutlass",
}
RESULTS, DOC_CHARACTERS = 5, 700


class Symbol(NamedTuple):
    name: str
    signature: str
    doc: str


def dsl_folder() -> Path:
    """Of the `cutlass` package."""
    spec = importlib.util.find_spec("nvidia_cutlass_dsl")  # under $PYTHONPATH, cutlass itself is not on the path
    folders = (spec and spec.submodule_search_locations) or ()
    return next(each for folder in folders for each in Path(folder).glob("*/cutlass"))


@cache
def symbols() -> list[Symbol]:
    root = dsl_folder()
    files = [(file, module) for module, file in device_library().items()]
    for place, module in _EXPORTED_AS.items():
        files += [
            (file, module)
            for file in ([root / place] if place.endswith(".py") else sorted((root / place).glob("*.py")))
        ]
    trees = ((ast.parse(file.read_bytes()), module) for file, module in files if file.exists())
    return list({symbol.name: symbol for tree, module in trees for symbol in _defined_in(tree, module)}.values())


def _defined_in(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[Symbol]:
    for node in scope.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            arguments = (
                re.sub(r"(?:, )?\b(?:loc|ip)\b(?:: [^=]+)?=None", "", ast.unparse(node.args))
                .removesuffix("*")
                .rstrip(", ")
            )
            returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            yield Symbol(f"{prefix}.{node.name}", f"({arguments}){returns}", ast.get_docstring(node) or "")
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield Symbol(f"{prefix}.{node.name}", "", ast.get_docstring(node) or "")
            yield from _defined_in(node, f"{prefix}.{node.name}")
        elif (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Call)
            and ast.unparse(node.value.func) == "partial"
        ):
            yield Symbol(f"{prefix}.{ast.unparse(node.targets[0])}", f" = {ast.unparse(node.value)}", "")


def search(query: str) -> str:
    words = [word for word in re.findall(r"[a-z0-9]+", query.lower()) if word not in ("cute", "cutlass")]

    def score(symbol: Symbol) -> float:
        name, text = symbol.name.lower(), (symbol.signature + symbol.doc).lower()
        exact = 10 * name.endswith("." + query.strip().lower().rsplit(".")[-1])
        return exact + sum(3 * (word in name) + (word in text) for word in words) - len(name) / 1000

    found = [symbol for symbol in sorted(symbols(), key=score, reverse=True)[:RESULTS] if score(symbol) > 0]
    return "\n\n".join(f"{s.name}{s.signature}\n{s.doc[:DOC_CHARACTERS]}".strip() for s in found) or "Nothing matches."
