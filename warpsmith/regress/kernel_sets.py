"""Opens what `regress` compares: a run, an export, a folder of targets or a git revision."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from warpsmith.errors import InputError
from warpsmith.files import read_text, write_atomically
from warpsmith.targets.space import BUCKETS
from warpsmith.targets.target import (
    BUILT_IN,
    CONTRACT,
    IMPORTABLE,
    KERNEL,
    SPACE,
    TUNED,
    Candidate,
    Target,
    built_in_targets,
    dims_key,
    find_target,
)
from warpsmith.runs.store import HEADER, Run
from warpsmith.models.kimi_k3.deployment import Dims
from warpsmith.export.runtime.manifest import MANIFEST, PACKAGE, Export

_TARGET_FILES = (KERNEL, CONTRACT, SPACE)
_LIBRARY = {f"warpsmith/kernels/{file}": file for file in IMPORTABLE}


@dataclass(frozen=True)
class Member:
    target: Target
    by_bucket: dict[str, Candidate]
    shapes: list[Dims] | None = None
    """An export has code for these alone. Source can be compiled for any."""


@dataclass(frozen=True)
class KernelSet:
    name: str
    members: dict[str, Member]
    gpu: str | None = None
    sources: set[str] = field(default_factory=set)
    """Of the times that it was made with. Source alone has none."""
    is_run: bool = False


def open_set(name: str, scratch: Path) -> KernelSet:
    """A path wins over a revision of the same name. `scratch` is a folder for a revision's files."""
    path = Path(name).expanduser()
    if (path / HEADER).exists() or (path / "ledger.jsonl").exists():
        return _from_run(name, path)
    wheels = sorted(path.glob(f"{PACKAGE}-*.whl")) if path.is_dir() else [path] * path.is_file()
    if len(wheels) > 1:
        raise InputError(f"{path} holds {len(wheels)} exports; name one of the wheels")
    if wheels:
        return _from_export(name, Export.from_wheel(wheels[0]))
    if (path / MANIFEST).exists():
        return _from_export(name, Export(path))
    if path.is_dir():
        folders = [file.parent for file in path.rglob(CONTRACT) if not _hidden(file.relative_to(path).parts)]
        return _from_folders(name, path, folders)
    if name == "built-in":
        return KernelSet(name, {target.name: _member(target, target.candidate()) for target in built_in_targets()})
    return _from_revision(name, scratch)


def _member(target: Target, candidate: Candidate) -> Member:
    return Member(target, dict.fromkeys(BUCKETS, candidate))


def _hidden(parts: Iterable[str]) -> bool:
    return any(part.startswith(".") or part in ("tests", "build") for part in parts)


def _from_run(name: str, folder: Path) -> KernelSet:
    with Run(folder, writable=False) as run:
        if not run.best:
            raise InputError(f"no candidate of the run in {folder} has passed the gates")
        member = _member(run.target, run.candidate(run.best))
        return KernelSet(name, {run.header.target: member}, run.header.gpu, {run.header.source}, is_run=True)


def _from_export(name: str, export: Export) -> KernelSet:
    if damage := export.damage():
        raise InputError(damage[0])
    manifest, members = export.manifest, dict[str, Member]()
    for kernel in manifest.kernels:
        variants = [variant for variant in manifest.variants if variant.kernel == kernel.content]
        files = {file: export.read(f"{kernel.folder}/{file}.txt").decode() for file in (KERNEL, SPACE, TUNED)}
        bundles = {dims_key(variant.dims): export.read(variant.bundle) for variant in variants}
        shapes = [variant.dims for variant in manifest.variants if variant.target == kernel.target]
        member = members.setdefault(kernel.target, Member(find_target(kernel.target), {}, shapes))
        member.by_bucket.update(dict.fromkeys(kernel.buckets, replace(Candidate.from_files(files), bundles=bundles)))
    return KernelSet(name, members, manifest.deployment.gpu, {variant.time.source for variant in manifest.variants})


def _from_folders(name: str, root: Path, folders: list[Path]) -> KernelSet:
    theirs = {file: read_text(root / path) for path, file in _LIBRARY.items() if (root / path).is_file()}
    modules = {file: source for file, source in theirs.items() if source != read_text(BUILT_IN / file)}
    members: dict[str, Member] = {}
    folders = sorted(folder for folder in folders if all((folder / file).is_file() for file in _TARGET_FILES))
    parts = {folder.resolve().name: Candidate.from_folder(folder) for folder in folders}
    for folder in folders:
        target = Target(folder.resolve().name, folder)
        if target.name in members:
            raise InputError(f"{name} has two targets named {target.name}; name the folder of one")
        members[target.name] = _member(target, replace(parts[target.name], modules=modules, parts=parts))
    if not members:
        raise InputError(f"{name} is no run, and holds no export and no folder with {', '.join(_TARGET_FILES)}")
    return KernelSet(name, members)


def _from_revision(name: str, scratch: Path) -> KernelSet:
    """REVISION or REVISION:FOLDER, in the repository around the working directory."""
    import git

    revision, _, within = name.partition(":")
    try:
        with git.Repo(search_parent_directories=True) as repo:
            root, tree = scratch / Path(repo.working_dir).name, repo.commit(revision).tree
            for path in filter(None, repo.git.ls_tree("-r", "-z", "--name-only", tree.hexsha).split("\0")):
                inside = PurePosixPath(path).is_relative_to(within) and ".." not in PurePosixPath(path).parts
                if path in _LIBRARY or (inside and PurePosixPath(path).name in (*_TARGET_FILES, TUNED)):
                    write_atomically(root / path, (tree / path).data_stream.read())
    except (git.GitError, git.BadName, git.BadObject, ValueError, IndexError):
        raise InputError(f"{name} is no run, export or folder, and no git revision here") from None
    start = root / within
    folders = [file.parent for file in start.rglob(CONTRACT) if not _hidden(file.relative_to(start).parts)]
    return _from_folders(name, root, folders)
