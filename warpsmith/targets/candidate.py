"""A candidate is one version of a target's kernel, with its space and its tuned parameters."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from warpsmith.buckets import BUCKETS, DECODE_BUCKETS, bucket_of
from warpsmith.errors import InputError
from warpsmith.files import digest, read_text
from warpsmith.hardware import relatives
from warpsmith.targets.library import INSTALLED, Library

if TYPE_CHECKING:
    from warpsmith.contracts.spec import Case
    from warpsmith.targets.space import Config

KERNEL, SPACE, TUNED = "kernel.py", "space.toml", "tuned.json"


def dims_key(dims: Mapping[str, int]) -> str:
    return json.dumps(dict(dims), sort_keys=True)


@dataclass(frozen=True)
class Candidate:
    kernel: str
    space: str
    tuned: Mapping[str, Any] = field(default_factory=dict)
    """By GPU name, then row bucket: {"config": parameters, "source": "estimated" or "measured"}."""
    library: Library = field(default=INSTALLED, compare=False, repr=False)
    """What it is compiled against."""

    @classmethod
    def from_files(cls, files: Mapping[str, str], where: str = TUNED) -> Self:
        from warpsmith.targets.tuned import parse_tuned

        return cls(files[KERNEL], files[SPACE], parse_tuned(files.get(TUNED, "{}"), where))

    @classmethod
    def from_folder(cls, folder: Path, kernel: str | None = None) -> Self:
        """A person may have typed its tuned values, so they are checked against the space."""
        from warpsmith.targets.space import parse_space
        from warpsmith.targets.tuned import checked

        files = {SPACE: "", KERNEL: read_text(folder / KERNEL) if kernel is None else kernel}
        files |= {name: read_text(folder / name) for name in (SPACE, TUNED) if (folder / name).exists()}
        if not (own := cls.from_files(files, where := str(folder / TUNED))).tuned:
            return own
        return replace(own, tuned=checked(files[TUNED], where, parse_space(own.space, str(folder / SPACE), [])))

    def files(self) -> dict[str, str]:
        return {KERNEL: self.kernel, SPACE: self.space, TUNED: json.dumps(self.tuned, indent=1, sort_keys=True) + "\n"}

    @property
    def content(self) -> str:
        """The hash of the source and the parameters."""
        return digest(self.files())

    def of_step(self, target: str) -> "Candidate":
        """For a chain of targets: the space and the tuned parameters of one of its steps."""
        if not (files := self.library.step_files(target)):
            raise InputError(f"the contract's parts() names {target!r}, which is no built-in target")
        return Candidate.from_files({KERNEL: "", **files})

    def serves(self, case: "Case") -> bool:
        """A candidate must serve every case of its contract."""
        return True

    def tuned_for(self, gpu: str, bucket: str) -> Mapping[str, Any]:
        """Above 64 rows, a bucket that is not tuned takes the parameters of the nearest smaller one that is."""
        names = list(BUCKETS)
        nearest = [bucket, *reversed(names[len(DECODE_BUCKETS) - 1 : names.index(bucket)])]
        entries = (self.tuned.get(name, {}).get(each) for each in nearest for name in relatives(gpu))
        return next((dict(entry["config"]) for entry in entries if entry), {})

    def config(self, gpu: str, rows: int, dims: Mapping[str, int]) -> "Config":
        from warpsmith.targets.space import parse_space

        return parse_space(self.space, SPACE, []).resolve(self.tuned_for(gpu, bucket_of(rows)), dims)

    def with_config(self, gpu: str, bucket: str, config: Mapping[str, Any], source: str) -> Self:
        entry = {"config": dict(config), "source": source}
        return replace(self, tuned={**self.tuned, gpu: {**self.tuned.get(gpu, {}), bucket: entry}})


@dataclass(frozen=True)
class ExportedKernel(Candidate):
    """An export's own code is checked in place of compiling its source."""

    bundles: Mapping[str, bytes] = field(default_factory=dict)
    """By dims_key."""
