"""Opens saved results: ours, those of `vllm bench serve`, and the folder of a comparison."""

import contextlib
import json
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.schema import read_stored
from warpsmith.serving.ab import bench
from warpsmith.serving.ab.results import ROLES, Result


def read_result(path: Path) -> Result:
    fields = None
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        fields = json.loads(read_text(path))
    if isinstance(fields, dict) and "format" not in fields and "output_throughput" in fields:
        return bench.as_result(fields, path)
    return read_stored(path, Result, "a saved result of `warpsmith compare` or `vllm bench serve`")


def read_pair(folder: Path) -> tuple[Result, Result]:
    if missing := [f"{role}.json" for role in ROLES if not (folder / f"{role}.json").is_file()]:
        raise InputError(f"{folder} is not the folder of a comparison: it has no {' or '.join(missing)}")
    return read_result(folder / "baseline.json"), read_result(folder / "candidate.json")
