"""Our checker's time against SentryWard's, on the single-launch scenes that it accepts. Goal: 30 times as fast.

The two do different jobs. SentryWard is static and covers every input; we run one concrete input.
Both start from PTX, and both times include parsing it.
"""

import json
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any

from scenes import OURS, UPSTREAM
from scenes.stage import Compilers, Stage

from warpsmith.bundle.format import Bundle
from warpsmith.emulator.launches import load_program

VERSION, TIME_LIMIT_S = "0.1.1", 300
ENVIRONMENT = Path(__file__).parents[1] / "build" / f"sentryward-{VERSION}"
FINISHED = ("race_free", "potential_race", "not_wellsynced", "invalid_lifecycle")
_LOAD = r"ld\.param(?:\.v(\d))?\.[a-z](\d+)\s[^;]*_param_(\d+)(?:\+(\d+))?\]"
_SEVERAL_LAUNCHES = re.compile("tp8|experts|shot|our_moe|our_mla")
SCENES = {name: scene for name, scene in (OURS | UPSTREAM).items() if not _SEVERAL_LAUNCHES.search(name)}


def their_input(bundle: Bundle, scalars: dict[str, int]) -> dict[str, Any]:
    [launch] = bundle.launches
    shape = {"grid_dim": launch.grid, "block_dim": launch.block, "dynamic_shared_bytes": launch.shared_bytes}
    pointers = {(at.parameter, at.offset): at.symbol for at in launch.relocations if at.symbol not in scalars}
    values = launch.bind({**dict.fromkeys(pointers.values(), 0), **scalars}).parameters
    declared = {number: kind for kind, number in re.findall(r"\.param \.([a-z]\d+) \w+_param_(\d+)", bundle.ptx)}
    arguments = {}
    for count, bits, name, start in re.findall(_LOAD, bundle.ptx):
        index, size = int(name), int(bits) // 8
        for offset in range(int(start or 0), int(start or 0) + size * int(count or 1), size):
            raw, kind = values[index][offset : offset + size], declared.get(name, f"b{bits}")
            value = struct.unpack("<f", raw)[0] if kind == "f32" else int.from_bytes(raw, "little")
            arguments[index, offset] = {"parameter": index, "offset": offset, "type": kind, "value": value}
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": launch.kernel,
        "launch": shape | ({"cluster_dim": launch.cluster} if launch.cluster != (1, 1, 1) else {}),
        "declarations": [
            {"parameter": index, "offset": offset, "type": "pointer", "space": "global", "object": name}
            for (index, offset), name in pointers.items()
        ],
        "arguments": [argument for place, argument in arguments.items() if place not in pointers],
        "assumptions": {"representative_branches": True, "bounded_computation_loops": True},  # so that it accepts more
    }


def their_run(bundle: Bundle, scalars: dict[str, int]) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "code.ptx").write_text(bundle.ptx)
        Path(folder, "input.json").write_text(json.dumps(their_input(bundle, scalars)))
        limits = ["--timeout", str(TIME_LIMIT_S), "--memory-limit-mib", "6000"]
        command = [str(ENVIRONMENT / "bin/sentryward"), "code.ptx", "--input", "input.json", *limits]
        report = json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)
    codes = [each.get("code", "") for each in report.get("diagnostics", [])[:1]]
    return " ".join([report["result"], *codes]), report.get("elapsed_seconds", 0)


def main(names: list[str]) -> None:
    if not (ENVIRONMENT / "bin/sentryward").exists():
        venv.create(ENVIRONMENT, with_pip=True)
        subprocess.run([ENVIRONMENT / "bin/pip", "install", "--quiet", f"sentryward=={VERSION}"], check=True)
    compilers, ratios = Compilers(), []
    for name in names:
        SCENES[name](stage := Stage(compilers))
        [(_, bundle)] = stage.bundles.values()
        start = time.perf_counter()
        load_program.__wrapped__(bundle.ptx, bundle.launches[0].kernel)
        ours = stage.seconds + time.perf_counter() - start
        result, theirs = their_run(bundle, stage.scalars)
        ratios += [theirs / ours] * result.startswith(FINISHED)
        print(f"{name:24} ours {ours:6.3f} s  SentryWard {theirs:6.1f} s  {theirs / ours:5.0f}x  {result}", flush=True)
    compilers.close()
    print(f"{statistics.geometric_mean(ratios):.0f}x: the geometric mean over the {len(ratios)} that it finishes")


if __name__ == "__main__":
    main(sys.argv[1:] or list(SCENES))
