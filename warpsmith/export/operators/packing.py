"""Packs checked operators with the code that calls them: as a wheel for torch, or as a solution to a definition."""

import ast
import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warpsmith import __version__
from warpsmith.contracts.operator import Definition
from warpsmith.export.operators.registration import MANIFEST
from warpsmith.export.wheel import pack_wheel
from warpsmith.files import digest, read_text, write_atomically

SOLUTION = "solution.json"
_ROOT = Path(__file__).parents[2]
_CALLING = (
    "errors",
    "files",
    "bundle/formulas",
    "bundle/format",
    "device/driver",
    "export/operators/matching",
    "export/operators/calling",
)
_NEEDS = ("torch>=2.11", "cuda-bindings>=13.0")
_INIT = '''"""Importing this registers its operators, as torch.ops.{name}.NAME and as attributes of this module."""

from pathlib import Path

from .registration import register

globals().update(register(Path(__file__).parent))
'''
_MAIN = '''"""Launches CuTe DSL kernels that warpsmith has compiled and checked. Their source is under source/."""

import base64
import json
from pathlib import Path

from .calling import Operator

_HERE = Path(__file__).parent
_MANIFEST = json.loads((_HERE / "{manifest}").read_text(encoding="utf-8"))
_OPERATOR = Operator(_MANIFEST, {name!r}, lambda path: base64.b64decode((_HERE / (path + ".b64")).read_bytes()))
_INPUTS, _OUTPUTS, _FIXED = {inputs!r}, {outputs!r}, {fixed!r}
_SCALARS = {{"SymInt": int, "int": int, "float": float, "bool": bool}}


def run({parameters}):
    _given = dict(zip(_INPUTS, [{parameters}]))
    for _name, _value in _FIXED.items():
        if _given[_name] is not None and (_value is None or _given[_name] != _value):
            raise ValueError(f"this solution was checked only for {{_name}}={{_value}}")
    _arguments = {{_name: _given.get(_name) for _name in _OPERATOR.arguments}}
    for _name, _kind in _OPERATOR.arguments.items():
        if _kind in _SCALARS and _arguments[_name] is not None:
            _arguments[_name] = _SCALARS[_kind](_arguments[_name])
    _given.update(zip(_OPERATOR.outputs, _OPERATOR(_arguments)))
    return {returned}
'''


def _carried(modules: tuple[str, ...]) -> dict[str, bytes]:
    """Side by side, importing each other from wherever they are put."""
    files = {}
    for module in modules:
        tree = ast.parse(read_text(_ROOT / f"{module}.py"))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("warpsmith."):
                is_module = node.module.removeprefix("warpsmith.").replace(".", "/") in modules
                node.module, node.level = node.module.rpartition(".")[2] if is_module else None, 1
        files[f"{module.rpartition('/')[2]}.py"] = ast.unparse(tree).encode() + b"\n"
    return files


def _version(manifest: Mapping[str, Any]) -> str:
    return f"{__version__}+{manifest['gpu'].replace('-', '.')}.x{digest(manifest)[:12]}"


def write_torch_wheel(folder: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> Path:
    name = manifest["name"]
    own = {"__init__.py": _INIT.format(name=name).encode(), MANIFEST: json.dumps(manifest, indent=1).encode()}
    members = own | _carried((*_CALLING, "export/operators/registration")) | dict(files)
    summary = f"Verified kernels for {manifest['gpu']}, as torch operators: {', '.join(manifest['operators'])}"
    return pack_wheel(folder, name, _version(manifest), summary, _NEEDS, members)


def write_solution(
    folder: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes], definition: Definition | None
) -> Path:
    """For a target that was made from no definition, its inputs are the operator's arguments."""
    [(name, operator)] = manifest["operators"].items()
    arguments = [each for each in operator["arguments"] if each != "settled"]
    definition = definition or Definition(name, arguments, {each: each for each in operator["outputs"]})
    outputs = list(definition.outputs.values())
    main = _MAIN.format(
        manifest=MANIFEST,
        name=name,
        inputs=list(definition.inputs),
        outputs=outputs,
        fixed=dict(definition.fixed),
        parameters=", ".join(definition.inputs),
        returned="_given[_OUTPUTS[0]]" if len(outputs) == 1 else "tuple(_given[_name] for _name in _OUTPUTS)",
    )
    sources = {"main.py": main.encode(), MANIFEST: json.dumps(manifest, indent=1).encode(), **_carried(_CALLING)}
    sources |= dict(
        (f"{path}.b64", base64.b64encode(data)) if path.endswith(".zip") else (path, data)
        for path, data in files.items()
    )
    ran = all(each["facts"]["ran_on_gpu"] for each in operator["variants"])
    solution = {
        "name": f"{definition.name}_warpsmith_{digest(manifest)[:12]}",
        "definition": definition.name,
        "author": "warpsmith",
        "description": f"CuTe DSL kernels, checked for {manifest['gpu']}."
        + " Some have never run on a GPU." * (not ran),
        "spec": {
            "language": "python",
            "target_hardware": [f"NVIDIA_{manifest['gpu'].partition('-')[0].upper()}"],
            "entry_point": "main.py::run",
            "dependencies": list(_NEEDS),
            "destination_passing_style": False,
        },
        "sources": [{"path": path, "content": data.decode()} for path, data in sources.items()],
    }
    write_atomically(folder / SOLUTION, json.dumps(solution, indent=1) + "\n")
    return folder / SOLUTION
