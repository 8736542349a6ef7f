"""A contract.py in the making: its parts as Python source, which are put together for each trial."""

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class TensorDraft:
    dtype: str
    shape: list[int | str]
    values: str | None = None
    flags: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        more = [*filter(None, [self.values]), *(f"{flag}=True" for flag in sorted(self.flags))]
        return f"ws.Tensor({', '.join([f'torch.{self.dtype}', repr(self.shape), *more])})"


@dataclass
class Draft:
    title: str
    reference: str
    function: str
    axes: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, TensorDraft | str] = field(default_factory=dict)
    outputs: dict[str, TensorDraft | None] = field(default_factory=dict)
    workloads: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    """By input or output."""
    notes: list[str] = field(default_factory=list)
    """What was assumed, for the user to check."""
    captures: dict[str, Path] = field(default_factory=dict)

    @property
    def tensors(self) -> dict[str, TensorDraft]:
        return {name: each for name, each in self.inputs.items() if isinstance(each, TensorDraft)}

    def source(self) -> str:
        paragraphs = [_wrapped(self.title), "\n".join(_wrapped(f"- {note}", "  ") for note in self.notes)]
        docstring = "\n\n".join(filter(None, paragraphs)).replace("\\", "\\\\").replace('"', "'")
        parts = [self.function, *(self._table(name, getattr(self, name)) for name in ("axes", "inputs", "outputs"))]
        parts += [_block("workloads=[", (f"{each!r}," for each in self.workloads), "]")] * bool(self.workloads)
        parts += [f"{name}={value}" for name, value in self.options.items()]
        operator = _block("OPERATOR = ws.Operator(", (f"{part}," for part in parts), ")")
        imports = "import torch\n\nimport warpsmith.contracts as ws"
        return f'"""{docstring}\n"""\n\n{self.reference.strip()}\n\n\n{imports}\n\n{operator}\n'

    def _table(self, title: str, entries: Mapping[str, object]) -> str:
        def line(name: str) -> str:
            comment = _plain(self.comments.get(name, ""))[:200] * (title != "axes")
            return f"{name!r}: {entries[name]}," + f"  # {comment}" * bool(comment)

        return _block(f"{title}={{", map(line, entries), "}")


def _plain(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(_plain(text), 116, subsequent_indent=indent)


def _block(opening: str, lines: Iterable[str], closing: str) -> str:
    return "\n".join([opening, *(textwrap.indent(line, "    ") for line in lines), closing])
