"""NVIDIA's CuTe DSL examples under `warpsmith check`, unchanged. Goal: 90% pass their own check with no error finding.

python benchmarks/cutlass_examples.py CHECKOUT [PATTERN...], where CHECKOUT is one of github.com/NVIDIA/cutlass.
cutlass_examples.toml has the arguments that make each program small.
"""

import json
import os
import re
import subprocess
import sys
import time
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXAMPLES = Path("examples/python/CuTeDSL/cute")
GPUS = {"ampere": "h100", "hopper": "h100", "blackwell": "b200"}
TIME_LIMIT_S = 900
ARGUMENTS: dict[str, list[str]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def programs(root: Path) -> list[str]:
    """Those that can be run, and need one GPU."""
    files = (file for family in GPUS for file in sorted((root / family).rglob("*.py")))
    return [
        str(file.relative_to(root))
        for file in files
        if "__main__" in (text := file.read_text()) and "torch.distributed" not in text
    ]


def check(root: Path, program: str, arguments: str) -> str:
    """Why it does not pass, or nothing."""
    gpu = "gb300" if "sm103" in program else GPUS[program.split("/")[0]]
    command = [sys.executable, "-m", "warpsmith", "check", "--json", "--gpu", gpu, str(root / program)]
    start, environment = time.perf_counter(), os.environ | {"PYTHONWARNINGS": "ignore"}
    done = subprocess.run(
        ["timeout", str(TIME_LIMIT_S), *command, *arguments.split()], env=environment, capture_output=True, text=True
    )
    result = json.loads(done.stdout or '{"error": "it ran out of time"}')
    findings = result.get("findings", [])
    reasons = [
        f"{each['message']} {[f'{Path(file).name}:{line}' for file, line in each['locations']]}"
        for each in findings
        if each["severity"] != "advisory"
    ]
    if result.get("status") and not reasons:
        reasons = [line for line in done.stderr.splitlines() if re.search(r"Error|error", line)][-2:] or ["it failed"]
    if not result.get("launches") and not reasons:
        reasons = [result.get("error", "it launched no kernel")]
    counts = (
        f"{result.get('launches', 0)} launches, {sum(each['severity'] == 'advisory' for each in findings)} advisories"
    )
    title = f"{'FAIL' if reasons else 'pass'} {time.perf_counter() - start:4.0f} s  {program} {arguments}: {counts}"
    print("\n      ".join([title, *(reason[:300] for reason in reasons[:8])]), flush=True)
    return "".join(reasons)


def main(checkout: str, *patterns: str) -> None:
    root = Path(checkout) / EXAMPLES
    runs = [
        (program, arguments)
        for program in programs(root)
        for arguments in ARGUMENTS.get(program, [""])
        if any(re.search(pattern, f"{program} {arguments}") for pattern in patterns or [""])
    ]
    if not runs:
        sys.exit(f"no such example under {root}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        reasons = list(pool.map(lambda run: check(root, *run), runs))
    failures = Counter[str]()
    for (program, _), reason in zip(runs, reasons, strict=True):
        failures[program] += bool(reason)
    passed = sum(not count for count in failures.values())
    print(
        f"\n{passed} of {len(failures)} programs pass in each of their {len(runs)} runs: {passed / len(failures):.1%}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
