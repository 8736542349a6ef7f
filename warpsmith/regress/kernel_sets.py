"""Opens what `regress` compares: a run, an export, a folder of targets or a git revision."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from warpsmith.buckets import BUCKETS
from warpsmith.errors import InputError
from warpsmith.evaluators.verdict import GATES_VERSION
from warpsmith.export.runtime.deployment import Dims
from warpsmith.export.runtime.manifest import MANIFEST, PACKAGE, Export
from warpsmith.export.selection import deployment_class, model_for
from warpsmith.files import digest
from warpsmith.regress import source_tree
from warpsmith.runs.store import HEADER, Run
from warpsmith.targets.candidate import KERNEL, SPACE, TUNED, Candidate, ExportedKernel, dims_key
from warpsmith.targets.library import Library, released_library
from warpsmith.targets.target import CONTRACT, Target, built_in_targets, find_target

_TARGET_FILES = (KERNEL, CONTRACT, SPACE)
EARLIER_GATES = "earlier"
"""Of a run or an export that passed weaker gates than today's, or under another contract."""


@dataclass(frozen=True)
class Member:
    target: Target
    by_bucket: dict[str, Candidate]
    shapes: list[Dims] | None = None
    """An export has code for these alone. Source can be compiled for any."""
    gates: str = field(default_factory=source_tree.installed_gates)
    """Stands for the gates that it goes with."""


@dataclass(frozen=True)
class KernelSet:
    name: str
    members: dict[str, Member]
    gpu: str | None = None
    sources: set[str] = field(default_factory=set)
    """Of the times that it was made with. Source alone has none."""
    is_run: bool = False
    usual_targets: frozenset[str] = frozenset()
    """Of an export: those that an export of its model has by default."""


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
        return _from_folders(name, path, path)
    if name == "built-in":
        return KernelSet(name, {target.name: _member(target, target.candidate()) for target in built_in_targets()})
    return _from_folders(name, *source_tree.check_out(name, scratch))


def _member(target: Target, candidate: Candidate) -> Member:
    return Member(target, dict.fromkeys(BUCKETS, candidate))


def _hidden(parts: Iterable[str]) -> bool:
    return any(part.startswith(".") or part in ("tests", "build") for part in parts)


def _from_run(name: str, folder: Path) -> KernelSet:
    with Run(folder, writable=False) as run:
        if not run.best:
            raise InputError(f"no candidate of the run in {folder} has passed the gates")
        member = _member(run.target, run.candidate(run.best))
        member = replace(member, gates=EARLIER_GATES) if run.outdated(run.best) else member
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
        library = Library(renamed=released_library().renamed)
        exported = replace(ExportedKernel.from_files(files), bundles=bundles, library=library)
        member.by_bucket.update(dict.fromkeys(kernel.buckets, exported))
        judged = kernel.verdict.get("gates_version"), kernel.verdict.get("contract")
        if judged != (GATES_VERSION, digest(member.target.contract.source)):
            members[kernel.target] = replace(member, gates=EARLIER_GATES)
    sources: set[str] = {variant.time.source for variant in manifest.variants}
    usual = frozenset(deployment_class(model_for(members)).default_targets())
    return KernelSet(name, members, manifest.deployment.gpu, sources, usual_targets=usual)


def _from_folders(name: str, root: Path, start: Path) -> KernelSet:
    """The targets under `start`, with what they import from the tree at `root`."""
    folders = [file.parent for file in start.rglob(CONTRACT) if not _hidden(file.relative_to(start).parts)]
    folders = sorted(folder for folder in folders if all((folder / file).is_file() for file in _TARGET_FILES))
    if not folders:
        raise InputError(f"{name} is no run, and holds no export and no folder with {', '.join(_TARGET_FILES)}")
    library, gates, members = source_tree.library_in(root, folders), source_tree.gates_in(root), dict[str, Member]()
    for folder in folders:
        target = Target(folder.resolve().name, folder, library)
        if target.name in members:
            raise InputError(f"{name} has two targets named {target.name}; name the folder of one")
        candidate = replace(Candidate.from_folder(folder), library=library)
        members[target.name] = replace(_member(target, candidate), gates=gates)
    return KernelSet(name, members)
