import json
from dataclasses import asdict

import typer

from warpsmith.cli import common

_STYLES = {"ok": "green", "missing": "red", "optional": "yellow"}


def doctor(as_json: common.JsonOption = False) -> None:
    """Say what works on this machine, and how to get the rest."""
    from warpsmith.cli.doctor_checks import examine
    from warpsmith.cli.screen import Screen

    screen, checks = Screen(as_json), []
    for check in examine():
        checks.append(check)
        screen.say(f"{check.state:10}{check.name:19}{check.found}", _STYLES[check.state])
        if check.remedy:
            screen.say(f"{'':29}{check.remedy}")
    ready = all(check.state != "missing" for check in checks)
    screen.say("\nKernels can be optimized here." if ready else "\nNo kernel can be checked here yet.", "bold")
    if as_json:
        common.emit(json.dumps({"ready": ready, "checks": list(map(asdict, checks))}))
    raise typer.Exit(0 if ready else 1)
