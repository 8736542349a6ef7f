"""Tensors from a real model, as a case's values: captures/NAME.safetensors beside the contract."""

import hashlib
import shutil
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

import torch

from warpsmith.contracts.spec import Buffer
from warpsmith.errors import InputError, unknown

FOLDER, SUFFIX = "captures", ".safetensors"


def files_in(target: Path) -> dict[str, Path]:
    return {file.stem: file.resolve() for file in sorted((target / FOLDER).glob(f"*{SUFFIX}"))}


def hashes(files: Mapping[str, Path]) -> dict[str, str]:
    def of(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {name: of(path) for name, path in files.items()}


def copy_to(target: Path, files: Mapping[str, Path]) -> None:
    for name, path in files.items():
        if not (copy := target / FOLDER / f"{name}{SUFFIX}").exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(path, copy.with_suffix(".part"))).replace(copy)


def values(
    path: Path, buffers: Mapping[str, Buffer], rows: int | None, rng: torch.Generator, absent: Collection[str] = ()
) -> dict[str, torch.Tensor]:
    """An input or state that begins with the case's rows gets a random choice of the file's, the same for all."""
    found, chosen, stored = {}, None, 0
    given = {name: buffer for name, buffer in buffers.items() if buffer.is_given}
    for name, tensor in _load(path, path.stat().st_mtime_ns).items():
        if name in absent:
            continue
        if not (buffer := given.get(name)):
            raise InputError(f"{path}: {unknown('constant, input or state', name, given)}")
        if tensor.is_floating_point() and not buffer.dtype.is_floating_point:
            raise InputError(f"{path}: {name} is {tensor.dtype}, and its buffer is {buffer.dtype}")
        axis = int(buffer.sharded)
        if (
            rows
            and buffer.role != "constant"
            and buffer.shape[:1] == (rows,)
            and tensor.ndim == axis + len(buffer.shape)
        ):
            if not tensor.shape[axis] or stored not in (0, tensor.shape[axis]):
                raise InputError(f"{path}: {name} has {tensor.shape[axis]} rows; each token needs one in every tensor")
            stored = tensor.shape[axis]
            chosen = torch.randperm(max(stored, rows), generator=rng)[:rows] % stored if chosen is None else chosen
            tensor = tensor.index_select(axis, chosen)
        if tensor.shape[axis:] != buffer.shape:
            raise InputError(f"{path}: {name} has the shape {tuple(tensor.shape)}, and its buffer {buffer.shape}")
        if not tensor.to(buffer.dtype).double().isfinite().all():
            raise InputError(f"{path}: {name} holds values that are not finite as {buffer.dtype}")
        found[name] = tensor
    if not found and not absent:
        raise InputError(f"{path} holds no tensor")
    return found


@lru_cache(maxsize=4)
def _load(path: Path, _changed: int) -> dict[str, torch.Tensor]:
    import safetensors.torch  # a GPU node needs it only for such a target

    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from None
