"""A pytest plugin: the core that `make test-sanitized` built takes the installed one's place."""

import importlib.util
import sys
from pathlib import Path

NAME = "warpsmith.emulator._core"
[library] = Path(__file__).parents[1].glob("build/sanitized/warpsmith/emulator/_core*.so")
assert NAME not in sys.modules
sys.modules[NAME] = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(NAME, library))
spec.loader.exec_module(sys.modules[NAME])
