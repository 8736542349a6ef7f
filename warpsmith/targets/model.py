"""A served model, such as Kimi K3, as the framework sees it. CONTRIBUTING.md shows how to add one."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

_DEVICE_CODE = ("shapes", "device.*", "targets.*.kernel")


@dataclass(frozen=True)
class Model:
    name: str
    """Stands for its whole decode step on the command line."""
    title: str
    package: str
    """It holds `targets/`, perhaps `step.py`, and for an export `deployment.py` and `vllm/`."""
    kit_targets: Sequence[str] = ()
    """What a kit measures by default."""
    speculative_config: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's settings for its drafter."""
    contracts_are_tested: bool = False
    """Its own tests show that no contract passes an idle kernel, so the evaluator need not."""

    @cached_property
    def folder(self) -> Path:
        spec = importlib.util.find_spec(self.package)
        assert spec and spec.submodule_search_locations, f"{self.package} is not a package"
        return Path(spec.origin).parent if spec.origin else Path(spec.submodule_search_locations[0])

    @cached_property
    def target_folders(self) -> dict[str, Path]:
        return {file.parent.name: file.parent for file in sorted(self.folder.glob("targets/*/contract.py"))}

    @property
    def root(self) -> Path:
        """The folder that its package is imported from."""
        return self.folder.parents[self.package.count(".")]

    @property
    def has_step(self) -> bool:
        return (self.folder / "step.py").is_file()

    def module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")

    def is_device_code(self, module: str) -> bool:
        """A kernel may import such a module of it. The references are not among them."""
        return any(fnmatchcase(module, f"{self.package}.{pattern}") for pattern in _DEVICE_CODE)

    def modules(self) -> dict[str, Path]:
        """A contract may import any of them."""
        files = (file for file in sorted(self.folder.rglob("*.py")) if file.stem != "__init__")
        return {".".join([self.package, *file.relative_to(self.folder).with_suffix("").parts]): file for file in files}
