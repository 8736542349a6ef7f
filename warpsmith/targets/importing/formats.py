"""definition.json and workload.jsonl, as FlashInfer Trace and SOL-ExecBench write them."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from warpsmith.errors import InputError, unknown
from warpsmith.files import read_text
from warpsmith.schema import explain, json_lines, line_of, unique_keys

MAX_DEFINITION_BYTES, MAX_WORKLOAD_BYTES = 4 << 20, 64 << 20
Name = Annotated[str, pydantic.StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Axis(pydantic.BaseModel):
    type: Literal["const", "var", "expr"]
    value: pydantic.NonNegativeInt | None = None
    expression: str | None = None


class Argument(pydantic.BaseModel):
    shape: list[Name | pydantic.NonNegativeInt | Annotated[str, pydantic.Field(pattern=r"^\d+$")]] | None
    """None for a Python scalar."""
    dtype: str
    optional: bool = False
    param: str | None = None
    """The name that the library's own function has for it. Of an output: the argument that it is written to."""
    description: str | None = None


class Problem(pydantic.BaseModel):
    """A definition."""

    name: str = pydantic.Field(min_length=1)
    op_type: str | None = None
    description: str | None = None
    axes: dict[Name, Axis]
    inputs: dict[Name, Argument]
    outputs: dict[Name, Argument]
    constraints: list[str] | None = None
    reference: str | None = None
    custom_inputs_entrypoint: Name | None = None


class Given(pydantic.BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | pydantic.FiniteFloat | None = None
    path: str | None = None
    tensor_key: str | None = None

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> "Given":
        needed = {"scalar": ["value"], "safetensors": ["path", "tensor_key"]}.get(self.type, [])
        if missing := [name for name in needed if getattr(self, name) is None]:
            raise ValueError(f"an input of type {self.type} needs a {missing[0]}")
        return self


class Workload(pydantic.BaseModel):
    definition: str | None = None
    axes: dict[Name, pydantic.NonNegativeInt]
    inputs: dict[Name, Given] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_trace(cls, line: Any) -> Any:
        """FlashInfer wraps each in a trace, which names its definition."""
        wrapped = isinstance(line, dict) and isinstance(line.get("workload"), dict)
        return {**line["workload"], "definition": line.get("definition")} if wrapped else line


def _require_at_most(path: Path, size: int) -> None:
    if path.is_file() and path.stat().st_size > size:
        raise InputError(f"{path} is larger than the limit of {size >> 20} MB")


def read_definition(path: Path) -> Problem:
    _require_at_most(path, MAX_DEFINITION_BYTES)
    text = read_text(path)
    try:
        problem = Problem.model_validate(json.loads(text, object_pairs_hook=unique_keys))
    except pydantic.ValidationError as error:
        message, keys = explain(error, Problem)
        raise InputError(f"{path}:{line_of(text, keys)}: {message}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not one JSON object: {error}") from None
    if not (problem.reference or "").strip():
        raise InputError(f"{path} has no `reference`, so nothing says what its kernel must compute")
    return problem


def read_workloads(path: Path, problem: Problem) -> list[Workload]:
    """Those of this definition: a server's dump has the lines of many."""
    _require_at_most(path, MAX_WORKLOAD_BYTES)
    lines = list(json_lines(path, Workload))
    if not (own := [each for each in lines if each.definition in (None, problem.name)]):
        others = sorted({each.definition for each in lines if each.definition})
        raise InputError(
            f"{path} has no workload of {problem.name}" + f", only of {', '.join(others[:5])}" * bool(others)
        )
    for number, workload in enumerate(own, 1):
        where = f"{path}: workload {number}"
        for name, value in workload.axes.items():
            if not (axis := problem.axes.get(name)):
                raise InputError(f"{where} has an {unknown('axis', name, problem.axes)}")
            if axis.type == "const" and axis.value not in (None, value):
                raise InputError(f"{where} has {name}={value}, and the definition fixes it at {axis.value}")
        for name, given in workload.inputs.items():
            if not (argument := problem.inputs.get(name)):
                raise InputError(f"{where} has an {unknown('input', name, problem.inputs)}")
            if given.type == "scalar" and argument.shape:
                raise InputError(f"{where} gives {name} as a scalar, and it is a tensor")
            if given.type == "custom" and not problem.custom_inputs_entrypoint:
                raise InputError(
                    f"{where} has the custom input {name}, and the definition has no custom_inputs_entrypoint"
                )
        if differing := workload.axes.keys() ^ own[0].axes.keys():
            raise InputError(f"{where} and the first differ in whether they give {min(differing)}")
    return own
