"""What the model is shown of the device code that its kernel may import: signatures and docstrings, with no bodies."""

import ast
from collections.abc import Iterator

from warpsmith.sources import Sources, named_in, parse
from warpsmith.targets.library import DEVICE_PACKAGE
from warpsmith.targets.skeleton import is_skeleton

HELPERS = "warpsmith.kernels.helpers"
MOST_CHARACTERS = 12_000
_FOR_A_FIRST_KERNEL = ("tensors", "arithmetic", "activations", "warps", "ptx", "reduction", "mma", "cluster")


def outline(modules: Sources, kernel: str) -> str:
    """Of the helpers and of what `kernel` imports, as far as they fit. Any other module gets one line."""
    shown = {name: _summary(name, source) for name, source in modules.items()}
    imported = sorted(modules.keys() & set(named_in(kernel)), key=lambda name: (-len(modules[name]), name))
    usual = [f"{DEVICE_PACKAGE}.{name}" for name in _FOR_A_FIRST_KERNEL if is_skeleton(kernel)]
    for name in (HELPERS, *imported, *usual):  # the largest first: the kernel's structure comes from those
        longer = shown | {name: "\n".join([_summary(name, modules[name]), *_definitions(modules[name])])}
        if len("\n".join(longer.values())) <= MOST_CHARACTERS:
            shown = longer
    return "\n".join(shown.values())


def _first_line(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> str:
    return (ast.get_docstring(node) or "").partition("\n")[0]


def _summary(name: str, source: str) -> str:
    return f"{name}: {_first_line(parse(source))}"


def _definitions(source: str) -> Iterator[str]:
    for node in parse(source).body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            arguments = node.args
            keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            kept = [(each, default) for each, default in keywords if each.arg != "loc"]
            arguments.kwonlyargs, arguments.kw_defaults = [each for each, _ in kept], [default for _, default in kept]
            returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            yield f"  {node.name}({ast.unparse(arguments)}){returns}  {_first_line(node)}".rstrip()
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            fields = (ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign))
            yield f"  class {node.name}({', '.join(fields)})  {_first_line(node)}".rstrip()
