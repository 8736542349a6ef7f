"""Gets tapes of vLLM's own launches. A process in its environment records them, and the cache keeps them."""

import json
import pickle
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.bundle.assembler import tool
from warpsmith.emulator.check.script import check_script
from warpsmith.errors import ToolFault
from warpsmith.evaluators.cache import Cache, code_version
from warpsmith.evaluators.timing.tape import Tape
from warpsmith.files import digest
from warpsmith.hardware import Gpu
from warpsmith.targets import upstream

TAPE_CODE = (
    "bundle",
    "emulator",
    *(f"evaluators/timing/{name}.py" for name in ("attribution", "capture", "pipes", "stages", "tape")),
)
"""No constant of the hardware is in it, so a calibration keeps the tapes."""


class Recipe(NamedTuple):
    """A function that returns a tape, and its arguments, which must be JSON. capture.py has what it records with."""

    module: str
    function: str
    arguments: tuple[Any, ...] = ()


def packed(pickled: bytes) -> bytes:
    return zlib.compress(pickled, 1)


def unpacked(data: bytes) -> Tape:
    tape = pickle.loads(zlib.decompress(data))
    assert isinstance(tape, Tape)
    return tape


class Recorder:
    def __init__(self, python: Path, gpu: Gpu, cache: Cache, root: Path, sources: Iterable[Path]) -> None:
        """Modules are imported from `root`. What they record depends on `sources`."""
        self._python, self._gpu, self._cache, self._root = python, gpu, cache, root
        texts = (file.read_bytes() for file in sorted(sources))
        self.version = digest(code_version(*TAPE_CODE), upstream.versions(python), gpu.arch, gpu.sms, *texts)

    def prepare(self, recipes: Iterable[Recipe]) -> None:
        """Those of one module share a process, and so the kernels that it has compiled."""
        missing = [each for each in dict.fromkeys(recipes) if not self._cache.has(self._key(each))]
        for module in dict.fromkeys(each.module for each in missing):
            for recipe, data in self._record([each for each in missing if each.module == module]):
                self._cache.get(self._key(recipe), lambda data=data: data)  # type: ignore[misc]

    def tape(self, recipe: Recipe) -> Tape:
        return unpacked(self._cache.get(self._key(recipe), lambda: dict(self._record([recipe]))[recipe]))

    def _key(self, recipe: Recipe) -> str:
        return digest("recipe", self.version, recipe)

    def _record(self, recipes: list[Recipe]) -> Iterator[tuple[Recipe, bytes]]:
        with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder:
            files, log = {each: Path(folder, str(number)) for number, each in enumerate(recipes)}, Path(folder, "log")
            settings = {
                "tools": {"nvdisasm": tool("nvdisasm")},
                "path": str(self._root),
                "module": recipes[0].module,
                "recipes": {str(file): recipe[1:] for recipe, file in files.items()},
            }
            with log.open("wb") as output:
                script = Path(__file__).with_name("capture.py")
                outcome = check_script(script, [json.dumps(settings)], self._gpu, python=self._python, output=output)
            for recipe, file in files.items():
                if not file.exists():
                    ending = log.read_text(errors="replace")[-3000:]
                    raise ToolFault(
                        f"vLLM's {recipe.function}{recipe.arguments} did not run (status {outcome.status}):\n{ending}"
                    )
                yield recipe, packed(file.read_bytes())
