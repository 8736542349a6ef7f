"""Describes a plain torch function as a definition, from an example of each argument."""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from warpsmith.errors import InputError, unknown
from warpsmith.files import read_text
from warpsmith.targets.importing.formats import Argument, Axis, Given, Problem, Workload
from warpsmith.targets.importing.importer import Import
from warpsmith.targets.importing.inputs import DTYPES
from warpsmith.targets.importing.reference_source import Reference

_SHORT = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}
_SHORT |= {"fp8": "float8_e4m3fn", "i32": "int32", "i64": "int64", "u8": "uint8", "i8": "int8"}
_TENSOR = re.compile(r"(?:torch\.)?(\w+)\s*\[([\w\s,]*)\](?:\s*:?\s*(-?[\d.e+-]+?)\.\.(-?[\d.e+-]+))?")


def axis_ranges(texts: Sequence[str]) -> dict[str, range]:
    """From `rows=1..256`, or `hidden=4096`."""
    found = {}
    for text in texts:
        match = re.fullmatch(r"\s*(\w+)\s*=\s*(\d{1,10})\s*(?:(?:\.\.|-)\s*(\d{1,10})\s*)?", text)
        if not match or not 1 <= int(match[2]) <= int(match[3] or match[2]):
            raise InputError(f"--axis {text!r}: write a range such as rows=1..256, or a size such as hidden=4096")
        found[match[1]] = range(int(match[2]), int(match[3] or match[2]) + 1)
    return found


def function_import(path: Path, function: str, examples: Sequence[str], chosen: Mapping[str, range]) -> Import:
    reference = Reference.parse(read_text(path), str(path), function)
    inputs, scalars, bounds = dict[str, Argument](), dict[str, Given](), dict[str, str]()
    for example in examples:
        name, _, text = (part.strip() for part in example.partition("="))
        if name not in reference.parameters:
            raise InputError(f"--arg {example!r}: {unknown(f'parameter of {function}', name, reference.parameters)}")
        if match := _TENSOR.fullmatch(text):
            if (dtype := _SHORT.get(match[1].lower(), match[1].lower())) not in DTYPES:
                raise InputError(f"--arg {example!r}: {unknown('dtype', dtype, [*DTYPES, *_SHORT])}")
            inputs[name] = Argument(shape=re.findall(r"\w+", match[2]), dtype=dtype)
            bounds |= (
                {name: f"ws.Between({_number(match[3], example)}, {_number(match[4], example)})"} if match[3] else {}
            )
        else:
            scalars[name] = Given(type="scalar", value=(value := _number(text, example)))
            inputs[name] = Argument(shape=None, dtype={bool: "bool", int: "int64", float: "float32"}[type(value)])
    if missing := [name for name in reference.parameters if name not in {*inputs, *reference.defaults}]:
        raise InputError(
            f"{function} takes {missing[0]}: give an example, "
            f"as --arg '{missing[0]}=bf16[rows, 4096]' or --arg {missing[0]}=0.5"
        )
    axes = {
        size: Axis(type="var") for each in inputs.values() for size in map(str, each.shape or ()) if not size.isdigit()
    }
    ordered = {name: inputs[name] for name in reference.parameters if name in inputs}
    problem = Problem(
        name=function,
        description=ast.get_docstring(reference.entry),
        axes=axes,
        inputs=ordered,
        outputs={},
        reference=reference.source,
    )
    return Import(problem, reference, chosen=chosen, examples=Workload(axes={}, inputs=scalars), values=bounds)


def _number(text: str, example: str) -> float:
    try:
        value = ast.literal_eval(text.capitalize())
    except (ValueError, SyntaxError):
        value = None
    if not isinstance(value, int | float) or abs(value) == float("inf"):
        raise InputError(
            f"--arg {example!r}: write a tensor such as bf16[rows, 4096] or i32[rows]:0..99, a number, or true or false"
        )
    return value
