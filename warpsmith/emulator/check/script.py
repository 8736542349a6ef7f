"""Checks a script in a process of its own, so that the verdict outlives whatever the script does to that process."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from warpsmith.emulator import _core
from warpsmith.emulator.findings import Finding, Kind, Severity, Site, distinct, verdict_of
from warpsmith.errors import InputError, ToolFault
from warpsmith.hardware import Gpu


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["clean", "unsafe", "incomplete"]
    launches: int
    status: int
    """The script's own exit status; 128 more than the number of a signal that killed it."""
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        findings = [dataclasses.asdict(each) | {"locations": each.locations} for each in self.findings]
        return {"verdict": self.verdict, "launches": self.launches, "status": self.status, "findings": findings}


def check_script(
    script: Path,
    arguments: Sequence[str],
    gpu: Gpu,
    *,
    quiet: bool = False,
    python: Path | None = None,
    output: IO[bytes] | None = None,
    **options: int | None,
) -> Outcome:
    """`options` are those of gpu.Options. With `quiet`, the script's standard output goes to standard error.

    `python` is that of another environment, which needs torch, cuda-bindings and pyelftools, but not warpsmith.
    `output` takes all that the script prints.
    """
    if not script.is_file():
        raise InputError(f"{script} is not a file; give the path of a Python program")
    with tempfile.TemporaryDirectory(prefix="warpsmith-") as folder:
        log = Path(folder, "log")
        log.touch()
        settings = json.dumps({"log": str(log), "gpu": gpu.name, "options": options, "core": _core.__file__})
        command = [
            str(python or sys.executable),
            "-P",
            str(Path(__file__).with_name("child.py")),
            settings,
            str(script),
            *arguments,
        ]
        status = subprocess.run(command, stdout=output or (sys.__stderr__ if quiet else None), stderr=output).returncode
        events = [json.loads(line) for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]
    kinds = [kind for kind, _ in events]
    if faults := [message for kind, message in events if kind == "fault"]:
        raise ToolFault(faults[0])
    if "ready" not in kinds:
        raise ToolFault(f"the virtual GPU did not start (status {status})")
    findings = [_finding(fields) for kind, fields in events if kind == "finding"]
    if "launch" in kinds and "end" not in kinds[len(kinds) - kinds[::-1].index("launch") :]:
        findings.append(
            Finding(Kind.UNSUPPORTED, Severity.INCOMPLETE, "the script's process ended before its launches had run")
        )
    return Outcome(
        verdict_of(findings), kinds.count("launch"), status if status >= 0 else 128 - status, distinct(findings)
    )


def _finding(fields: dict[str, Any]) -> Finding:
    sites = tuple(Site(**each) for each in fields["sites"])
    return Finding(Kind(fields["kind"]), Severity(fields["severity"]), fields["message"], sites, fields["hint"])
