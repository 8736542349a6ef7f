"""Packs a manifest, its files and the plugin into a wheel with an import name of its own."""

import ast
import json
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from wheel.wheelfile import WheelFile

from warpsmith import __version__, vllm_releases
from warpsmith.errors import InputError
from warpsmith.export.runtime.manifest import MANIFEST, PACKAGE, Manifest
from warpsmith.files import read_text, write_atomically
from warpsmith.sources import module_at
from warpsmith.targets.model import Model

_ROOT = Path(__file__).parents[1]
_OF_THE_FRAMEWORK = (
    "errors.py",
    "files.py",
    "schema.py",
    "vllm_releases.py",
    "bundle/format.py",
    "bundle/formulas.py",
    "device/driver.py",
    "device/rounds.py",
    "export/runtime/*.py",
)
_OF_A_MODEL = ("shapes.py", "config.py", "deployment.py", "deployment/*.py", "vllm/**/*.py")
_MOVED = {"export/runtime/smoke.py": "serving/plugin/smoke.py"}  # users run it by that name


def plugin_code(model: Model) -> dict[str, bytes]:
    """Our modules and the model's under the wheel's name, so that it neither needs them nor collides with them."""
    if not (model.folder / "vllm/__init__.py").is_file():
        raise InputError(f"{model.title} has no seams in vLLM: {model.folder} has no vllm/__init__.py")
    files = {_MOVED.get(path, path): file for path, file in _matching(_ROOT, _OF_THE_FRAMEWORK).items()}
    files |= {f"{_home(model)}/{path}": file for path, file in _matching(model.folder, _OF_A_MODEL).items()}
    packages = {(folder / "__init__.py").as_posix(): b"" for path in files for folder in Path(path).parents}
    carried = {module_at(f"{PACKAGE}/{path}").removesuffix(".__init__") for path in (*files, *packages)}
    names = {model.package: module_at(f"{PACKAGE}/{_home(model)}"), "warpsmith": PACKAGE}
    return dict(sorted((packages | {path: _renamed(file, names, carried) for path, file in files.items()}).items()))


def _home(model: Model) -> str:
    return f"models/{model.package.rpartition('.')[2]}"


def _matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for pattern in patterns for file in folder.glob(pattern)}


def _renamed(file: Path, names: Mapping[str, str], carried: set[str]) -> bytes:
    """The file, with each package in its imports replaced as `names` says. The first that fits counts."""

    def in_the_wheel(module: str) -> str | None:
        old = next((old for old in names if f"{module}.".startswith(f"{old}.")), None)
        return old and names[old] + module.removeprefix(old)

    tree = ast.parse(read_text(file), file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) and any(in_the_wheel(alias.name) for alias in node.names):
            raise InputError(f"{file}:{node.lineno}: a wheel renames this package, so use `from ... import ...`")
        if isinstance(node, ast.ImportFrom) and not node.level and (module := in_the_wheel(node.module or "")):
            if module not in carried:
                raise InputError(f"{file}:{node.lineno}: a wheel does not carry {node.module}")
            node.module = module
    return ast.unparse(tree).encode() + b"\n"


def write_wheel(folder: Path, model: Model, manifest: Manifest, files: Mapping[str, bytes]) -> Path:
    sealed, deployment = manifest.sealed(), manifest.deployment
    version = f"{__version__}+{deployment.gpu.replace('-', '.')}.tp{deployment.tp}.x{sealed['id'][:12]}"
    register = f"{module_at(f'{PACKAGE}/{_home(model)}')}.vllm:register"
    summary = f"Verified {model.title} decode kernels for {deployment.gpu} at TP{deployment.tp}"
    members = {**files, MANIFEST: json.dumps(sealed, indent=1).encode()}
    entry_points = f"[vllm.general_plugins]\nwarpsmith = {register}\n"
    return pack_wheel(folder, PACKAGE, version, summary, [vllm_releases.REQUIREMENT], members, entry_points)


def pack_wheel(
    folder: Path,
    package: str,
    version: str,
    summary: str,
    needs: Sequence[str],
    files: Mapping[str, bytes],
    entry_points: str = "",
) -> Path:
    """The wheel appears whole or not at all."""
    info, name = f"{package}-{version}.dist-info", f"{package}-{version}-py3-none-any.whl"
    members: dict[str, bytes | str] = {f"{package}/{path}": data for path, data in files.items()}
    members |= {
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\nSummary: {summary}\nRequires-Python: >=3.11\n"
            + "".join(f"Requires-Dist: {each}\n" for each in needs)
        ),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: warpsmith\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **({f"{info}/entry_points.txt": entry_points} if entry_points else {}),
    }
    with tempfile.TemporaryDirectory() as scratch:
        with _UndatedWheel(Path(scratch, name), "w") as wheel:
            for path, data in members.items():
                wheel.writestr(path, data)
        write_atomically(folder / name, Path(scratch, name).read_bytes())
    return folder / name


class _UndatedWheel(WheelFile):
    """Equal contents give equal bytes."""

    def writestr(self, path: str, data: bytes | str) -> None:
        member = zipfile.ZipInfo(path)
        member.external_attr = 0o100644 << 16
        super().writestr(member, data, zipfile.ZIP_DEFLATED)
