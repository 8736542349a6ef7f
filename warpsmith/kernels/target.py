"""A target is a folder: a contract, and a kernel with its space. A candidate is one version of those two."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warpsmith.errors import InputError, unknown
from warpsmith.files import digest, read_text
from warpsmith.hardware import relatives
from warpsmith.upstream import environment

if TYPE_CHECKING:
    from warpsmith.contracts.spec import Case, Contract
    from warpsmith.kernels.space import Config

BUILT_IN = Path(__file__).parent
HELPERS, HARDWARE_OPS = BUILT_IN / "helpers.py", BUILT_IN / "hardware_ops.py"
KERNEL, SPACE, TUNED, CONTRACT = "kernel.py", "space.toml", "tuned.json", "contract.py"
UPSTREAM = "upstream"
IMPORTABLE = (
    HELPERS.name,
    HARDWARE_OPS.name,
    *sorted(f"{file.parent.name}/{KERNEL}" for file in BUILT_IN.glob(f"*/{KERNEL}")),
)
"""What a candidate may import: the device helpers, and the built-in kernels."""


def dims_key(dims: Mapping[str, int]) -> str:
    return json.dumps(dict(dims), sort_keys=True)


@dataclass(frozen=True)
class Candidate:
    kernel: str
    space: str
    tuned: Mapping[str, Any] = field(default_factory=dict)
    """By GPU name, then row bucket: {"config": parameters, "source": "estimated" or "measured"}."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """Other versions of IMPORTABLE files to compile with. It is not stored."""
    parts: Mapping[str, "Candidate"] = field(default_factory=dict)
    """By target: other versions of the spaces and tuned values that a chain's steps have. It is not stored."""
    bundles: Mapping[str, bytes] = field(default_factory=dict)
    """By dims_key: an export's own code, which is checked in place of compiling. It is not stored."""
    upstream: bool = False
    """It is an adapter around one of vLLM's kernels, and compiles in vLLM's environment."""
    complete_at_launch: tuple[str, ...] = ()
    """Buffers that such a kernel requires to be complete when it starts, and may read before its PDL wait."""
    condition: str = "True"
    """On a case's dimensions: where such a kernel applies."""

    def serves(self, case: "Case") -> bool:
        from warpsmith.kernels.space import Space

        return (case.timed or not self.upstream) and not Space(constraints=[self.condition]).broken_constraint(
            {}, case.dims
        )

    @classmethod
    def from_files(cls, files: Mapping[str, str], where: str = TUNED) -> "Candidate":
        from warpsmith.kernels.tuned import parse_tuned

        return cls(files[KERNEL], files[SPACE], parse_tuned(files.get(TUNED, "{}"), where))

    @classmethod
    def from_folder(cls, folder: Path) -> "Candidate":
        """A person may have typed its tuned values, so they are checked against the space."""
        from warpsmith.kernels.space import parse_space
        from warpsmith.kernels.tuned import checked

        files = {name: read_text(folder / name) for name in [KERNEL, SPACE] + [TUNED] * (folder / TUNED).exists()}
        if not (own := cls.from_files(files, where := str(folder / TUNED))).tuned:
            return own
        return replace(own, tuned=checked(files[TUNED], where, parse_space(own.space, str(folder / SPACE), [])))

    def files(self) -> dict[str, str]:
        return {KERNEL: self.kernel, SPACE: self.space, TUNED: json.dumps(self.tuned, indent=1, sort_keys=True) + "\n"}

    @property
    def content(self) -> str:
        """The hash of the source and the parameters."""
        return digest(self.files())

    def tuned_for(self, gpu: str, bucket: str) -> Mapping[str, Any]:
        entries = (self.tuned.get(name, {}).get(bucket) for name in relatives(gpu))
        return next((dict(entry["config"]) for entry in entries if entry), {})

    def config(self, gpu: str, dims: Mapping[str, int]) -> "Config":
        from warpsmith.kernels.space import bucket_of, parse_space

        return parse_space(self.space, SPACE, []).resolve(self.tuned_for(gpu, bucket_of(dims["rows"])), dims)

    def with_config(self, gpu: str, bucket: str, config: Mapping[str, Any], source: str) -> "Candidate":
        entry = {"config": dict(config), "source": source}
        return replace(self, tuned={**self.tuned, gpu: {**self.tuned.get(gpu, {}), bucket: entry}})


@dataclass(frozen=True)
class Target:
    name: str
    folder: Path

    @cached_property
    def contract(self) -> "Contract":
        from warpsmith.contracts.spec import Contract  # torch is slow to import, and listing targets needs none

        return Contract(self.folder / CONTRACT)

    @property
    def has_built_in_contract(self) -> bool:
        """Its folder may be a copy."""
        own = BUILT_IN / self.name / CONTRACT
        return own.is_file() and read_text(own) == self.contract.source

    def candidate(self, kernel: Path | None = None) -> Candidate:
        """The folder's own kernel, or another file in its place."""
        from warpsmith.kernels.space import parse_space

        own = Candidate.from_folder(self.folder)
        parse_space(own.space, str(self.folder / SPACE), [case.dims for case in self.contract.cases])
        return replace(own, kernel=read_text(kernel)) if kernel else own

    def baselines(self, arch: str) -> dict[str, Candidate]:
        """The shipped kernel, the plain version that its series of patches starts from, and upstream's."""
        plain = Candidate.from_folder(self.series) if (self.series / KERNEL).exists() else None
        found = {"shipped": self.candidate(), "plain": plain, UPSTREAM: self.upstream_for(arch)}
        return {name: each for name, each in found.items() if each}

    def upstream_for(self, arch: str) -> Candidate | None:
        """If it can be compiled here."""
        return self.upstream() if arch in environment.ARCHITECTURES and not environment.problem() else None

    def upstream(self) -> Candidate | None:
        """Only for a built-in contract, or a run's copy of one. It serves the timed cases."""
        if not ((environment.ADAPTERS / f"{self.name}.py").is_file() and self.has_built_in_contract):
            return None
        source = environment.adapter_source(self.name)
        early, condition = (
            environment.declared(source, "COMPLETE_AT_LAUNCH", ()),
            environment.declared(source, "SERVES", "True"),
        )
        return Candidate(source, "", upstream=True, complete_at_launch=early, condition=condition)

    @property
    def series(self) -> Path:
        return self.folder / "series"


def built_in_targets() -> list[Target]:
    return [Target(path.parent.name, path.parent) for path in sorted(BUILT_IN.glob(f"*/{CONTRACT}"))]


def find_target(name: str) -> Target:
    """A built-in name, or the path of a folder. `./name` is always the folder."""
    built_in = {target.name: target for target in built_in_targets()}
    folder = Path(name).expanduser()
    if name.lower() in built_in:
        return built_in[name.lower()]
    if not folder.is_dir():
        raise InputError(f"{unknown('target', name, built_in)} (or give the path of a target's folder)")
    if missing := [file for file in (KERNEL, CONTRACT, SPACE) if not (folder / file).is_file()]:
        raise InputError(f"{folder} is not a target: it has no {', '.join(missing)}")
    return Target(folder.resolve().name, folder.resolve())
