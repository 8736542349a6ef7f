"""A definition's reference as source: its entry point, and the helpers that it calls but does not hold."""

import ast
import builtins
import contextlib
import importlib.util
import json
import re
import symtable
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.targets.upstream import vllm_python

_TEMPLATES = "flashinfer/trace/templates"
_MOST_NEIGHBOURS = 2000


@dataclass(frozen=True)
class Reference:
    source: str
    entry: ast.FunctionDef

    @classmethod
    def parse(cls, source: str, where: str, entry: str | None = None, besides: str | None = None) -> "Reference":
        """Unless `entry` names it, the entry point is `run`, or else the last function."""
        try:
            body = ast.parse(source).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"{where} is not Python: {error}") from None
        functions = {each.name: each for each in body if isinstance(each, ast.FunctionDef) and each.name != besides}
        if not (
            found := functions.get(entry or ("run" if "run" in functions else [*functions, ""][len(functions) - 1]))
        ):
            raise InputError(
                f"{where} defines no function {entry or 'run'}" + f", only {', '.join(functions)}" * bool(functions)
            )
        return cls(source, found)

    @property
    def parameters(self) -> list[str]:
        arguments = self.entry.args
        return [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]

    @property
    def defaults(self) -> dict[str, object]:
        """One that is no literal is given as `...`."""
        arguments, found = self.entry.args, dict[str, object]()
        pairs = zip(reversed([*arguments.posonlyargs, *arguments.args]), reversed(arguments.defaults), strict=False)
        for name, default in (*pairs, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)):
            if default:
                found[name.arg] = ...
                with contextlib.suppress(ValueError, TypeError):
                    found[name.arg] = ast.literal_eval(default)
        return found

    def reads(self, name: str) -> bool:
        """The parameter of that name, or that key of its other keywords."""
        if name not in self.parameters:
            return bool(self.entry.args.kwarg and re.search(rf"[\"']{name}[\"']", self.source))
        loaded = (
            each for each in ast.walk(self.entry) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
        )
        return any(each.id == name for each in loaded)

    def takes_none(self, name: str) -> bool:
        return self.defaults.get(name, 0) is None or bool(re.search(rf"\b{name} is (not )?None", self.source))


def undefined_names(source: str) -> set[str]:
    table = symtable.symtable(source, "reference", "exec")
    used, pending = set(), [table]
    while pending:
        used |= {each.get_name() for each in pending[-1].get_symbols() if each.is_global() and each.is_referenced()}
        pending += pending.pop().get_children()
    defined = {each.get_name() for each in table.get_symbols() if each.is_assigned() or each.is_imported()}
    return set() if re.search(r"import \*", source) else used - defined - {*dir(builtins), "__file__"}


def with_helpers(source: str, definition: Path, named: Sequence[Path]) -> tuple[str, dict[str, Path]]:
    """FlashInfer's dump leaves out some of what a reference calls. Returns the whole, and where each part was found."""
    found, places = dict[str, Path](), list[tuple[Path, str]]()
    while missing := sorted(undefined_names(source)):
        places = places or list(_places(definition, named))
        first = [each for each in places if each[0] in found.values()]
        located = ((path, code) for path, text in (*first, *places) if (code := _statement_for(missing[0], text)))
        if missing[0] in found or not (hit := next(located, None)):
            raise InputError(
                f"{definition}: its reference uses {', '.join(missing)}, which it does not define. "
                f"Install flashinfer-python, or give --helpers a file or folder that has it, such as {_TEMPLATES}"
            )
        found[missing[0]], source = hit[0], _inserted(source, hit[1])
    return source, found


def _inserted(source: str, code: str) -> str:
    """After the imports that it begins with."""
    opening = (each for each in ast.parse(source).body if not isinstance(each, ast.Import | ast.ImportFrom | ast.Expr))
    first, lines = next(opening), source.split("\n")
    at = min(each.lineno for each in (first, *getattr(first, "decorator_list", ()))) - 1
    return "\n".join([*lines[:at], code, "", "", *lines[at:]])


def _places(definition: Path, named: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    spec, python = importlib.util.find_spec("flashinfer"), vllm_python()
    roots = [
        *definition.resolve().parents,
        *(Path(each).parent for each in (spec and spec.submodule_search_locations) or ()),
    ]
    roots += python.parents[1].glob("lib/python*/site-packages") if python else ()
    for path in named:
        if not path.exists():
            raise InputError(f"--helpers: {path} is missing")
        yield from ((file, read_text(file)) for file in (sorted(path.glob("*.py")) if path.is_dir() else [path]))
    for file in sorted(definition.parent.glob("*.json"))[:_MOST_NEIGHBOURS]:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            yield file, str(json.loads(read_text(file))["reference"])
    yield from ((file, read_text(file)) for root in roots for file in sorted((root / _TEMPLATES).glob("*.py")))


def _statement_for(name: str, text: str) -> str | None:
    """The one at the top level that defines it."""
    try:
        body = ast.parse(text).body if name in text else []
    except SyntaxError:
        return None
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            own = [each for each in node.names if (each.asname or each.name.partition(".")[0]) == name]
            if own and not getattr(node, "level", 0) and "flashinfer" not in ast.unparse(node):
                node.names = own
                return ast.unparse(node)
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if name in (getattr(node, "name", None), *(getattr(each, "id", None) for each in targets)):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            return "\n".join(text.split("\n")[first - 1 : node.end_lineno])
    return None
