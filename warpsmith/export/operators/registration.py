"""Registers a wheel's operators with torch. Its `__init__.py` calls this."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from warpsmith.export.operators.calling import SETTLED, Operator

MANIFEST = "operators.json"


def schema_of(arguments: dict[str, str], outputs: int) -> str:
    def parameter(number: int, name: str, kind: str) -> str:
        later_are_optional = all(each.endswith("?") for key, each in list(arguments.items())[number:] if key != SETTLED)
        typed = f"{kind.replace('!', f'(a{number}!)')} {name}"
        return f"*, {typed}=False" if name == SETTLED else typed + "=None" * later_are_optional

    listed = ", ".join(parameter(number, *each) for number, each in enumerate(arguments.items()))
    return f"({listed}) -> " + ("Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})")


def register(folder: Path) -> dict[str, Any]:
    """Returns the operators by name."""
    manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    for name in manifest["operators"]:
        _register(manifest["name"], Operator(manifest, name, lambda path: (folder / path).read_bytes()))
    return {name: getattr(getattr(torch.ops, manifest["name"]), name) for name in manifest["operators"]}


def _register(namespace: str, operator: Operator) -> None:
    def by_place(function: Callable[[dict[str, Any]], list[torch.Tensor]]) -> Callable[..., Any]:
        def call(*values: Any, **named: Any) -> Any:
            results = function(
                dict.fromkeys(operator.arguments) | dict(zip(operator.arguments, values, strict=False)) | named
            )
            return results[0] if len(results) == 1 else tuple(results) or None

        return call

    definition = torch.library.custom_op(
        f"{namespace}::{operator.name}",
        by_place(operator),
        mutates_args=[name for name, kind in operator.arguments.items() if "!" in kind],
        schema=schema_of(operator.arguments, len(operator.outputs)),
    )
    definition.register_fake(by_place(operator.shapes))
