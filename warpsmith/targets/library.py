"""What kernels and contracts depend on besides their own files. A run holds its own version of it."""

import json
import zipfile
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from warpsmith.files import read_text
from warpsmith.sources import Sources, imported_by, module_at, path_of
from warpsmith.targets import registry

if TYPE_CHECKING:
    from warpsmith.bundle.compiler import Installation

DEVICE_PACKAGE = "warpsmith.kernels"
DEVICE_FOLDER = Path(__file__).parents[1] / "kernels"
STEP_FILES = ("space.toml", "tuned.json")
_RENAMED = "renamed.json"


@cache
def device_library() -> dict[str, Path]:
    """By module name."""
    files = (file for file in sorted(DEVICE_FOLDER.glob("*.py")) if file.stem != "__init__")
    return {f"{DEVICE_PACKAGE}.{file.stem}": file for file in files}


def installation() -> "Installation":
    """For the servers that compile candidates. A model's code reaches them only with a request."""
    from warpsmith.bundle.compiler import Installation  # `--help` imports this module

    folders = (str(model.folder) for model in registry.models().values())
    return Installation(preloaded=tuple(device_library()), hidden=tuple(folders))


@cache
def installed_device_code() -> dict[str, str]:
    files = dict(device_library())
    for model in registry.models().values():
        files |= {name: file for name, file in model.modules().items() if model.is_device_code(name)}
    return {name: read_text(file) for name, file in files.items()}


@cache
def installed_host_code() -> dict[str, Path]:
    return {name: file for model in registry.models().values() for name, file in model.modules().items()}


@dataclass(frozen=True)
class Library:
    """Whatever it does not hold is taken from the installation."""

    device: Sources = field(default_factory=dict)
    """What kernels import."""
    host: Sources = field(default_factory=dict)
    """What contracts import."""
    steps: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By target, its STEP_FILES: they give a chain the parameters of that step."""
    renamed: Mapping[str, tuple[str, str | None]] = field(default_factory=dict)
    """By the name of a scratch buffer that a contract has dropped: its element type, and its successor if any."""

    def imported_by_kernel(self, source: str) -> dict[str, str]:
        return imported_by(source, lambda name: self.device.get(name, installed_device_code().get(name)))

    def imported_by_contract(self, source: str) -> dict[str, str]:
        def find(name: str) -> str | None:
            if name in self.host:
                return self.host[name]
            return read_text(file) if (file := installed_host_code().get(name)) else None

        return imported_by(source, find)

    def for_compiler(self, source: str) -> dict[str, str]:
        """What a compile server needs beside that kernel. It has the installed device library loaded already."""
        installed, loaded = installed_device_code(), device_library()
        imported = self.imported_by_kernel(source).items()
        return {name: text for name, text in imported if name not in loaded or text != installed[name]}

    def dropped_buffers(self, offered: Container[str]) -> dict[str, tuple[str, str | None]]:
        """Those of `renamed` that a contract with the `offered` names lacks."""
        return {name: each for name, each in self.renamed.items() if name not in offered}

    def step_files(self, target: str) -> Mapping[str, str]:
        if target in self.steps:
            return self.steps[target]
        model = registry.model_of(target)
        files = [model.target_folders[target] / name for name in STEP_FILES] if model else []
        return {file.name: read_text(file) for file in files if file.exists()}

    def holding(self, kernel: str = "", contract: str = "", steps: Iterable[str] = ()) -> "Library":
        """With its own copy of the whole device library, and of what else these need."""
        whole = {name: installed_device_code()[name] for name in device_library()}
        return replace(
            self,
            device={**whole, **self.device, **self.imported_by_kernel(kernel)},
            host={**self.host, **self.imported_by_contract(contract)},
            steps={**self.steps, **{target: self.step_files(target) for target in steps}},
        )

    def files(self) -> dict[str, str]:
        return {
            **{f"device/{path_of(name)}": text for name, text in self.device.items()},
            **{f"host/{path_of(name)}": text for name, text in self.host.items()},
            **{f"steps/{step}/{name}": text for step, files in self.steps.items() for name, text in files.items()},
            **({_RENAMED: json.dumps(self.renamed, indent=1)} if self.renamed else {}),
        }

    @classmethod
    def from_files(cls, files: Mapping[str, str]) -> "Library":
        def under(folder: str) -> dict[str, str]:
            return {path.removeprefix(folder): text for path, text in files.items() if path.startswith(folder)}

        device, host = ({module_at(path): text for path, text in under(each).items()} for each in ("device/", "host/"))
        steps = {step: under(f"steps/{step}/") for step in {path.partition("/")[0] for path in under("steps/")}}
        renamed = {name: (kind, now) for name, (kind, now) in json.loads(files.get(_RENAMED, "{}")).items()}
        return cls(device, host, steps, renamed)


INSTALLED = Library()


@cache
def released_library() -> Library:
    """What runs of format 2 and their exports were written against. They held no library of their own."""
    with zipfile.ZipFile(Path(__file__).with_name("released_library.zip")) as archive:
        return Library.from_files({name: archive.read(name).decode() for name in archive.namelist()})
