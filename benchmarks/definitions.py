"""Makes a target from each definition in a folder, and counts those whose reference runs through the gates.

python benchmarks/definitions.py FLASHINFER/tests/trace/fi_trace_out [PATTERN]
"""

import re
import sys
import tempfile
import time
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.targets.importing.importer import definition_import


def main(folder: str, pattern: str = "") -> None:
    files, made = [each for each in sorted(Path(folder).glob("*.json")) if re.search(pattern, each.stem)], 0
    for file in files:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                definition_import(file, None, [], {}).draft(Path(scratch))
                outcome, made = "works", made + 1
            except InputError as error:
                outcome = str(error).replace(str(file), "it")
        print(f"{file.stem} ({time.monotonic() - began:.0f} s): {outcome}", flush=True)
    print(f"{made} of {len(files)} definitions give a target")


if __name__ == "__main__":
    main(*sys.argv[1:])
