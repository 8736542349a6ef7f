"""A target is a folder: a contract, and a kernel with its space. The built-in ones come from the registered models."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from warpsmith.errors import InputError, unknown
from warpsmith.files import read_text
from warpsmith.targets import registry
from warpsmith.targets.candidate import KERNEL, SPACE, Candidate
from warpsmith.targets.library import INSTALLED, Library
from warpsmith.targets.model import Model
from warpsmith.targets.skeleton import skeleton
from warpsmith.targets.upstream import RecordedKernel, UpstreamKernel, adapter, can_compile_for

if TYPE_CHECKING:
    from warpsmith.contracts.contract import Contract

CONTRACT = "contract.py"
UPSTREAM = "upstream"


@dataclass(frozen=True)
class Target:
    name: str
    folder: Path
    library: Library = field(default=INSTALLED, compare=False, repr=False)

    @cached_property
    def contract(self) -> "Contract":
        from warpsmith.contracts.contract import Contract  # torch is slow to import, and listing targets needs none

        source = read_text(path := self.folder / CONTRACT)
        return Contract(path, source, modules=self.library.imported_by_contract(source))

    @cached_property
    def model(self) -> Model | None:
        """That whose contract it has. Its folder may be a copy."""
        model = registry.model_of(self.name)
        same = model and read_text(model.target_folders[self.name] / CONTRACT) == read_text(self.folder / CONTRACT)
        return model if same else None

    @property
    def has_kernel(self) -> bool:
        return (self.folder / KERNEL).exists()

    def require_kernel(self) -> None:
        if not self.has_kernel:
            raise InputError(
                f"{self.folder} has no {KERNEL} yet. Add one, or have `warpsmith optimize --model` write it"
            )

    def candidate(self, kernel: Path | None = None) -> Candidate:
        """The folder's own kernel, or another file in its place."""
        from warpsmith.targets.space import parse_space

        own = Candidate.from_folder(self.folder, None if self.has_kernel else skeleton(self.contract))
        own = replace(own, library=self.library)
        parse_space(own.space, str(self.folder / SPACE), [case.dims for case in self.contract.cases])
        return replace(own, kernel=read_text(kernel)) if kernel else own

    def baselines(self, arch: str, measured: bool = False) -> dict[str, Candidate]:
        """The shipped kernel, the plain version that its series of patches starts from, and upstream's."""
        plain = Candidate.from_folder(self.series) if (self.series / KERNEL).exists() else None
        found = {
            "shipped": self.candidate() if self.has_kernel else None,
            "plain": plain,
            UPSTREAM: self.upstream_for(arch),
        }
        adapted = self.upstream()
        if (
            not measured
            and self.model
            and self.model.has_step
            and can_compile_for(arch)
            and not (adapted and adapted.condition == "True")
        ):
            found[UPSTREAM] = RecordedKernel("", "", target=self.name, adapter=adapted)
        return {name: each for name, each in found.items() if each}

    def upstream_for(self, arch: str) -> UpstreamKernel | None:
        """If it can be compiled here."""
        return self.upstream() if can_compile_for(arch) else None

    def upstream(self) -> UpstreamKernel | None:
        return adapter(self.model, self.name) if self.model else None

    @property
    def series(self) -> Path:
        return self.folder / "series"


def built_in_targets() -> list[Target]:
    return [Target(*each) for model in registry.models().values() for each in model.target_folders.items()]


def find_target(name: str) -> Target:
    """A built-in name, or the path of a folder. `./name` is always the folder."""
    built_in = {target.name: target for target in built_in_targets()}
    folder = Path(name).expanduser()
    if name.lower() in built_in:
        return built_in[name.lower()]
    if not folder.is_dir():
        raise InputError(f"{unknown('target', name, built_in)} (or give the path of a target's folder)")
    if not (folder / CONTRACT).is_file():
        raise InputError(f"{folder} is not a target: it has no {CONTRACT}")
    return Target(folder.resolve().name, folder.resolve())
