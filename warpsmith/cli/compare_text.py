"""A serving comparison on the terminal."""

from pathlib import Path

from warpsmith.cli.screen import Screen
from warpsmith.serving.ab.figures import KINDS, Figure
from warpsmith.serving.ab.report import Pairing, Report


def show(screen: Screen, found: Report, folder: Path | None) -> None:
    sides = found.baseline, found.candidate
    names = [side.name for side in sides]
    facts = [{**dict(side.facts), "GPU-hours": side.gpu_hours and f"{side.gpu_hours:.3g}"} for side in sides]
    rows = [[name, *("" if each[name] in (None, {}) else str(each[name]) for each in facts)] for name in facts[0]]
    screen.table("The deployments", ["", *names], [row for row in rows if any(row[1:])])
    for pairing in found.loads:
        screen.table(f"{pairing.name}, measured, with 95% intervals", ["", *names, "speed-up"], _rows(pairing))
    screen.say("")
    for pairing in found.loads:
        screen.say(pairing.headline, "bold")
        if pairing.quality.verdict == "pass":
            screen.say(f"Its quality holds: {pairing.quality.detail}.")
    for note in found.notes:
        screen.say(note, "yellow")
    if folder:
        screen.say(f"The results are in {folder}")


def _cell(figure: Figure | None) -> str:
    if not figure:
        return ""
    return f"{figure.value:.4g}" + (" ({:.4g} to {:.4g})".format(*figure.interval) if figure.interval else "")


def _rows(pairing: Pairing) -> list[list[str]]:
    sides = pairing.baseline, pairing.candidate
    rows = [
        [kind.label, *(_cell(side.figures.get(name)) for side in sides), _cell(pairing.speedups.get(name))]
        for name, kind in KINDS.items()
    ]
    lengths = [
        f"{side.acceptance_length:.2f}" + " (synthetic)" * side.synthetic_acceptance if side.acceptance_length else ""
        for side in sides
    ]
    rows += [
        ["acceptance length", *lengths],
        ["pass rate", *("" if side.pass_rate is None else f"{side.pass_rate:.1%}" for side in sides)],
        ["same greedy reply", "", "" if pairing.greedy_agreement is None else f"{pairing.greedy_agreement:.1%}"],
        ["runs", *(str(side.runs) for side in sides)],
        ["failed requests", *(f"{side.failed} of {side.requests}" for side in sides)],
    ]
    return [row for row in rows if any(row[1:])]
