"""Runs the kernels of vLLM's specialized K3 decode and of its drafter in the emulator, as vLLM launches them.

    python benchmarks/upstream_kernels.py [DRIVER | CASE ...]

The drivers are in upstream_programs/. Each case compares its results with a reference in torch. The status is 1 if a
case does not run or has wrong results; findings do not change it, since upstream's kernels have some.
"""

import argparse
import ast
import json
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.emulator.check.script import check_script
from warpsmith.hardware import gpu_for_arch
from warpsmith.targets import upstream

PROGRAMS = Path(__file__).with_name("upstream_programs")
K3 = "vllm/models/kimi_k3/nvidia"
FOLDERS = ("specialized_decode", "kv_balanced_mla")
_DECORATOR = re.compile(r"triton\.jit|cute\.(experimental\.)?kernel")

Result = dict[str, Any]
"""What upstream_programs/support.py writes for a case."""


class Function(NamedTuple):
    file: str
    name: str
    lines: range

    def ran_in(self, result: Result) -> bool:
        """Whether a kernel that the case launched has an instruction from its lines."""
        lines = (lines for file, lines in result["lines"].items() if file.endswith(f"{K3}/{self.file}"))
        return result["outcome"] != "did not run" and any(line in self.lines for each in lines for line in each)


def kernel_functions(python: Path) -> Iterator[Function]:
    """Read from the text, since only vLLM's environment can import them. Triton's inlined helpers are left out."""
    [root] = python.parents[1].glob(f"lib/*/site-packages/{K3}")
    for file in sorted(file for folder in FOLDERS for file in (root / folder).rglob("*.py")):
        text = file.read_text()
        for outer in ast.parse(text).body:
            for node in (each for each in ast.walk(outer) if isinstance(each, ast.FunctionDef)):
                decorators = " ".join(map(ast.unparse, node.decorator_list))
                is_helper = re.search(rf"(?<!def )\b{node.name}\(", text) if "triton.jit" in decorators else None
                if _DECORATOR.search(decorators) and not is_helper:
                    name = node.name if node is outer else f"{getattr(outer, 'name', '')}.{node.name}"
                    lines = range(node.decorator_list[0].lineno, (node.end_lineno or node.lineno) + 1)
                    yield Function(str(file.relative_to(root)), name, lines)


def drivers() -> dict[str, list[str]]:
    """The cases of each."""
    found = {file.stem: re.findall(r'(?m)^@case\(\s*"(\w+)"', file.read_text()) for file in PROGRAMS.glob("*.py")}
    return {name: cases for name, cases in sorted(found.items()) if cases}


def run_driver(name: str, cases: Sequence[str], python: Path, threads: int | None = None) -> list[Result]:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "results")).touch()
        script, arguments = PROGRAMS / f"{name}.py", ["--results", str(file), *cases]
        outcome = check_script(script, arguments, gpu_for_arch("sm_103a"), quiet=True, python=python, threads=threads)
        results = {each["case"]: each for each in map(json.loads, file.read_text().splitlines())}
    reason = f"the driver ended with status {outcome.status}"
    lost = {"outcome": "did not run", "reason": reason, "seconds": 0, "findings": [], "lines": {}}
    return [results.get(case, lost | {"case": case}) for case in cases]


def describe(result: Result) -> str:
    rows = [f"{result['case']}: {result['outcome']}, {result['seconds']} s. {result['reason']}".strip()]
    for finding in result["findings"]:
        places = dict.fromkeys(f"{'/'.join(Path(each['file']).parts[-2:])}:{each['line']}" for each in finding["sites"])
        rows.append(f"  {finding['severity']}, {' and '.join(places)}: {finding['message']}")
    return "\n".join(rows)


def summary(results: Sequence[Result], functions: Sequence[Function]) -> str:
    outcomes = Counter(each["outcome"] for each in results)
    rest = [function for function in functions if not any(map(function.ran_in, results))]
    rows = [f"{len(results)} cases: " + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())]
    rows.append(
        f"{len(functions) - len(rest)} of upstream's {len(functions)} kernel functions ran"
        + ". Not these:" * bool(rest)
    )
    return "\n".join([*rows, *(f"  {each.file}:{each.lines.start} {each.name}" for each in rest)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="of drivers or of cases; by default all")
    parser.add_argument("--threads", type=int, help="for the emulator; by default one for each core")
    options, known = parser.parse_args(), drivers()
    if unknown := set(options.names).difference(known, *known.values()):
        parser.error(f"no such driver or case: {', '.join(sorted(unknown))}")
    if not (python := upstream.vllm_python()) or upstream.problem():
        parser.error(str(upstream.problem()))
    results = []
    for name, cases in known.items():
        if wanted := [case for case in cases if not options.names or {name, case} & set(options.names)]:
            for result in run_driver(name, wanted, python, options.threads):
                print(describe(result), flush=True)
                results.append(result)
    print(summary(results, list(kernel_functions(python))))
    return any(each["outcome"] in ("wrong", "did not run") for each in results)


if __name__ == "__main__":
    sys.exit(main())
