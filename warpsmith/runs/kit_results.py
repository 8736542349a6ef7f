"""Reads what a kit measured, and ranks a run's candidates again by it."""

import itertools
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from warpsmith.device import kit_runner
from warpsmith.errors import InputError
from warpsmith.evaluators.measure import measured_timing
from warpsmith.evaluators.verdict import Timing, beats, mean_us
from warpsmith.files import read_text
from warpsmith.hardware import gpu_for_card
from warpsmith.runs import counterexamples
from warpsmith.runs.store import Run
from warpsmith.targets.target import UPSTREAM

CLEAR_GAP = 1.05


@dataclass
class Standing:
    """One contender of one target, as the GPU saw it."""

    target: str
    name: str
    timings: list[Timing] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    counterexamples: list[dict[str, Any]] = field(default_factory=list)
    complete: bool = True

    @property
    def us(self) -> float | None:
        """None unless it passed every case, so that all that are ranked have the same cases."""
        return mean_us(self.timings) if self.timings and self.complete and not self.problems else None


class Ranking(NamedTuple):
    """How well the estimates ranked the contenders of each case."""

    pairs: int
    """Whose measured times are clearly apart."""
    in_order: int
    worst_loss: float
    """By this share, a case's fastest estimate was slower than its fastest measurement."""


@dataclass(frozen=True)
class Results:
    card: dict[str, Any]
    date: str
    run: dict[str, str] | None
    ceilings: dict[str, float]
    standings: list[Standing]
    """By target, fastest first."""
    notes: list[str]
    estimates: list[list[tuple[float, float]]]
    """For each case, each contender's estimate that the kit was written with, and its measured time."""
    emulator: dict[str, Any]
    """How the card's instructions and each target's outputs compare with the emulator's."""

    @property
    def model_errors(self) -> list[float]:
        return [estimate / us - 1 for case in self.estimates for estimate, us in case]

    @property
    def ranking(self) -> "Ranking":
        pairs = [
            (a, b) for case in self.estimates for a, b in itertools.permutations(case, 2) if b[1] > CLEAR_GAP * a[1]
        ]
        losses = (min(case)[1] / min(us for _, us in case) - 1 for case in self.estimates if case)
        return Ranking(len(pairs), sum(a[0] < b[0] for a, b in pairs), max(losses, default=0))

    @property
    def file_name(self) -> str:
        return re.sub(r"[^A-Za-z0-9]+", "-", f"{self.card['name']} {self.date}") + ".json"


def read_results(path: Path) -> Results:
    try:
        report = json.loads(read_text(path))
        if report["format"] != kit_runner.FORMAT_VERSION:
            raise InputError(f"{path} has format {report['format']}, which needs another version of warpsmith")
        return _results(report)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} is not a whole results file of a kit ({type(error).__name__}: {error})") from None


def _results(report: dict[str, Any]) -> Results:
    card, notes, emulator, ceilings = report["card"], [], dict[str, Any](), dict[str, float]()
    estimates = defaultdict[str, list[tuple[float, float]]](list)
    standings: dict[tuple[str, str], Standing] = {}
    gpu = gpu_for_card(card)
    for title, job in report["plan"]["jobs"].items():
        result = report["results"].get(title, {"skipped": "the kit was stopped"})
        contenders = result.get("contenders", {})
        notes += [f"{title}: {text}" for text in (*kit_runner.problems(result), result.get("skipped")) if text]
        if problem := contenders.get("torch.compile", {}).get("problem"):
            notes.append(f"{title}: no torch.compile baseline: {problem}")
        ceilings |= {name: float(value) for name, value in result.get("ceilings", {}).items()}
        emulator |= {
            job.get("target", kind): dict(result[kind]) for kind in ("instructions", "outputs") if kind in result
        }
        for name in job["bundles"] if job["phase"] not in ("ceilings", "emulator") else ():
            standing = standings.setdefault((job["target"], name), Standing(job["target"], name))
            own, case = contenders.get(name, {}), job["case"]["name"]
            if problem := own.get("problem") or result.get("sanitizer"):
                standing.problems.append(f"{case}: {problem}")
                standing.counterexamples.append(job["case"] | {"seed": job["seed"], "timed": False})
            standing.complete &= job["phase"] != "kernels" or name in contenders or "unreachable" in result
            if "samples_us" not in own:
                continue
            timing = measured_timing(case, job["floor_us"], gpu, contenders, name, Path(job["bundles"][name]).stem)
            if job["phase"] == "kernels":
                standing.timings.append(timing)
                estimates[title] += [(float(job["estimates"][name]), timing.us)] if name in job["estimates"] else []
            for earlier in standing.timings if job["phase"] == "torch" else ():
                if earlier.case == case:
                    earlier.baselines |= timing.baselines
                    earlier.speedup_intervals |= timing.speedup_intervals
            if gpu.name == report["plan"]["gpu"] and timing.us < timing.floor_us:
                standing.problems.append(
                    f"{case}: {timing.us:.3g} us is under the physical floor, so the timer is wrong"
                )
    ranked = sorted(standings.values(), key=lambda standing: (standing.target, standing.us is None, standing.us or 0))
    return Results(
        card, report["date"], report["plan"].get("run"), ceilings, ranked, notes, list(estimates.values()), emulator
    )


def import_into_run(run: Run, results: Results) -> None:
    """Records the measured ranking. The best gives way if it failed, or is beaten beyond the noise."""
    if not results.run or results.run["id"] != run.header.id:
        raise InputError(f"these results are not from a kit of the run in {run.folder}")
    standings = [standing for standing in results.standings if standing.name != UPSTREAM]
    if unknown := [standing.name for standing in standings if standing.name not in run.entries]:
        raise InputError(f"the run in {run.folder} has no candidate {unknown[0]}")
    # Before this kit's own failures are added: those that it measured in full have just passed them on the GPU.
    current = {each.name for each in standings if not run.needs_new_verdict(run.entries[each.name])}
    best = next((standing for standing in standings if run.best and standing.name == run.best.id), None)
    counterexamples.keep(run.folder, (case for standing in standings for case in standing.counterexamples))
    if not any(
        (record["date"], record["card"]) == (results.date, results.card) for record in run.ledger.events("measured")
    ):
        ranking = [
            {"id": s.name, "us": s.us, "problems": s.problems, "timings": [timing.model_dump() for timing in s.timings]}
            for s in standings
        ]
        run.record("measured", date=results.date, card=results.card, ranking=ranking)
        run.export_best()
    for standing in standings if best else ():
        entry = run.entries[standing.name]
        eligible = standing.us and "full" in entry.verdicts and entry.outcome == "pass" and standing.name in current
        if (
            best
            and standing is not best
            and eligible
            and (best.problems or (best.us and beats(standing.timings, best.name)))
        ):
            return run.promote(entry)
