"""The manifest of an export, and reading an export back. Every file is checked against its hash."""

import hashlib
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal

import pydantic

from warpsmith.bundle.format import Bundle, BundleError
from warpsmith.errors import InputError
from warpsmith.export.runtime.deployment import DeploymentRecord, Dims
from warpsmith.files import digest

FORMAT_VERSION = 2
PACKAGE = "warpsmith_vllm"
MANIFEST = "manifest.json"


class Time(pydantic.BaseModel):
    us: float
    floor_us: float
    source: Literal["estimated", "measured"]
    hardware: str


class Kernel(pydantic.BaseModel):
    """One candidate: the source that some of the variants were compiled from."""

    target: str
    content: str
    """The hash of its source and parameters, which the approval is tied to."""
    folder: str
    buckets: list[str]
    origin: str
    approval: dict[str, Any] | None
    """None for a built-in kernel."""
    ran_on_gpu: bool
    """Every one of its variants has."""
    verdict: dict[str, Any]


class Variant(pydantic.BaseModel):
    target: str
    dims: Dims
    config: dict[str, Any]
    kernel: str
    bundle: str
    verdict: Literal["pass"]
    seed: int
    cases: list[str]
    worst_error: float
    triggers_early: bool
    time: Time
    ran_on_gpu: bool
    """This very code has, in the export, in its run or in a kit."""
    unchecked: list[str] = []
    """What the emulator could not run. Such a variant passed only the GPU's numerics and compute-sanitizer."""


class Manifest(pydantic.BaseModel):
    format: int = FORMAT_VERSION
    versions: dict[str, str]
    deployment: DeploymentRecord
    kernels: list[Kernel]
    variants: list[Variant]
    files: dict[str, str]
    """SHA-256, by path."""
    draft: dict[str, Any] | None = None
    """The speculative settings that it was made for, and where their inputs came from."""

    def targets(self) -> list[str]:
        return list(dict.fromkeys(variant.target for variant in self.variants))

    def sealed(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json")
        return {"id": digest(fields), **fields}


def _by_variant(fields: dict[str, Any]) -> dict[str, Any]:
    """The first format marked a whole kernel as run for any one case. Only a variant's own measured time shows it."""
    variants = [each | {"ran_on_gpu": each["time"]["source"] == "measured"} for each in fields["variants"]]
    never = {each["kernel"] for each in variants if not each["ran_on_gpu"]}
    kernels = [each | {"ran_on_gpu": each["content"] not in never} for each in fields["kernels"]]
    return fields | {"variants": variants, "kernels": kernels}


class Export:
    """An installed export's package folder, or the same folder inside its wheel."""

    def __init__(self, root: Path | zipfile.Path) -> None:
        self._root = root
        try:
            fields = dict(json.loads(self._read(MANIFEST)))
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"{root / MANIFEST} is truncated or damaged: {error}") from None
        if fields.get("format") not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{root / MANIFEST} has format {fields.get('format')}, which needs another warpsmith")
        self.id: str = fields.pop("id", "")
        if self.id != digest(fields):
            raise InputError(f"{root / MANIFEST} was edited after the export: its contents do not match its id")
        try:
            self.manifest = Manifest.model_validate(_by_variant(fields) if fields["format"] == 1 else fields)
        except pydantic.ValidationError as error:
            raise InputError(f"{root / MANIFEST}: {error.errors()[0]['loc']}: {error.errors()[0]['msg']}") from None

    @classmethod
    def from_wheel(cls, path: Path) -> "Export":
        try:
            return cls(zipfile.Path(path, f"{PACKAGE}/"))
        except (zipfile.BadZipFile, OSError) as error:
            raise InputError(f"{path} is not a whole wheel: {error}") from None

    def read(self, path: str) -> bytes:
        data = self._read(path)
        if hashlib.sha256(data).hexdigest() != self.manifest.files.get(path):
            raise InputError(f"{self._root / path} was edited or truncated: its hash is not the one in {MANIFEST}")
        return data

    def bundle(self, variant: Variant) -> Bundle:
        try:
            return Bundle.from_bytes(self.read(variant.bundle))
        except BundleError as error:
            raise InputError(f"{self._root / variant.bundle}: {error}") from None

    def damage(self) -> list[str]:
        problems = []
        for path in self.manifest.files:
            try:
                self.read(path)
            except InputError as error:
                problems.append(str(error))
        return problems

    def _read(self, path: str) -> bytes:
        try:
            return (self._root / path).read_bytes()
        except (FileNotFoundError, KeyError):
            raise InputError(f"{self._root / path} is missing") from None
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read {self._root / path}: {error}") from None
