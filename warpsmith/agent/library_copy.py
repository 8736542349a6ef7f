"""Puts a copy of a library function into a kernel's source, in the place of its import."""

import ast
from collections.abc import Iterator

from warpsmith.agent.working_copy import Refused
from warpsmith.errors import unknown
from warpsmith.sources import Sources, imported_by, parse

_Definition = ast.FunctionDef | ast.ClassDef
_Import = ast.Import | ast.ImportFrom


def copied(kernel: str, wanted: str, modules: Sources) -> tuple[str, str]:
    """The new kernel, and what to tell the model."""
    try:
        own = parse(kernel).body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Refused(f"kernel.py is not valid Python, so mend that first: {error}") from None
    imported = imported_by(kernel, modules.get)
    module, node = _find(wanted.strip(), modules, imported)
    if any(node.name in _names(each) for each in own if not isinstance(each, _Import)):
        raise Refused(f"kernel.py defines {node.name} already")
    body, present = parse(modules[module]).body, {name: each for each in own for name in _names(each)}
    used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - {node.name}
    needed = [(name, each) for each in body for name in _names(each) if name in used]
    if clashes := [name for name, _ in needed if name in present and not isinstance(present[name], _Import)]:
        note = f" It will use kernel.py's own {', '.join(clashes)}."
    else:
        note = ""
    imports = dict.fromkeys(_import_of(name, each, module) for name, each in needed if name not in present)

    lines, first = kernel.split("\n"), min(each.lineno for each in (node, *node.decorator_list))
    # At its call site, a profile would hide the copy's own lines.
    code = [line for line in modules[module].split("\n")[first - 1 : node.end_lineno] if line != "@at_call_site"]
    imports.pop("from warpsmith.kernels.tracing import at_call_site", None)
    own_imports = [each for each in own if isinstance(each, _Import)]
    end = (own_imports[-1].end_lineno or 0) if own_imports else 0
    lines[end:end] = [*imports, "", "", *code]
    for each in reversed([each for each in own_imports if node.name in _names(each)]):
        each.names = [alias for alias in each.names if (alias.asname or alias.name) != node.name]
        lines[each.lineno - 1 : each.end_lineno] = [ast.unparse(each)] if each.names else []
    if callers := [f"{name}.{each}" for name, source in imported.items() for each in _callers(source, node.name)]:
        note += f" These still call the library's, unless you copy them too: {', '.join(callers[:8])}."
    return "\n".join(lines), f"Copied {module}.{node.name} to below the imports. Call it as {node.name}.{note}"


def _find(wanted: str, modules: Sources, preferred: Sources) -> tuple[str, _Definition]:
    known = {
        f"{module}.{node.name}": (module, node)
        for module, source in modules.items()
        for node in parse(source).body
        if isinstance(node, _Definition)
    }
    found = [name for name in known if f".{name}".endswith(f".{wanted}")]
    found = [name for name in found if known[name][0] in preferred] or found
    if len(found) > 1:
        raise Refused(f"{wanted} may be {' or '.join(found)}")
    if not found:
        raise Refused(unknown("function", wanted, {name.rpartition(".")[2] for name in known}).partition("; choose")[0])
    return known[found[0]]


def _names(node: ast.stmt) -> list[str]:
    """Those that a statement at the top level binds."""
    if isinstance(node, _Import):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, _Definition):
        return [node.name]
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]


def _import_of(name: str, node: ast.stmt, module: str) -> str:
    if not isinstance(node, _Import):
        return f"from {module} import {name}"
    alias = ast.unparse(node.names[_names(node).index(name)])
    return f"from {node.module} import {alias}" if isinstance(node, ast.ImportFrom) else f"import {alias}"


def _callers(source: str, name: str) -> Iterator[str]:
    for node in parse(source).body:
        if isinstance(node, _Definition) and any(getattr(each, "id", None) == name for each in ast.walk(node)):
            yield node.name
