"""Measures two deployments against each other, in alternating runs. It is `warpsmith compare` for Python."""

import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from warpsmith.errors import InputError
from warpsmith.files import write_atomically
from warpsmith.locks import held
from warpsmith.schema import explain
from warpsmith.serving.ab import saved
from warpsmith.serving.ab.loads import workloads
from warpsmith.serving.ab.options import QUALITY_PROMPTS, REPEATS, LoadOptions, ServerOptions
from warpsmith.serving.ab.report import Report, report, unmet_preset
from warpsmith.serving.ab.results import ROLES, Facts, Result
from warpsmith.serving.ab.runner import Runner, alternate
from warpsmith.serving.ab.sides import is_saved, live_side

__all__ = ["LoadOptions", "Outcome", "ServerOptions", "compare"]


@dataclass(frozen=True)
class Outcome:
    report: Report
    folder: Path | None
    error: str | None
    """Why the comparison stopped early, or what it failed: the quality gate, or too many requests."""

    def to_json(self, indent: int | None = None) -> str:
        folder = self.folder and str(self.folder.resolve())
        return json.dumps({**self.report.model_dump(mode="json"), "folder": folder, "error": self.error}, indent=indent)


def compare(
    baseline: str | Path,
    candidate: str | Path | None = None,
    *,
    out: str | Path | None = None,
    load: LoadOptions = LoadOptions(),
    server: ServerOptions = ServerOptions(),
    candidate_server: ServerOptions | None = None,
    baseline_facts: Mapping[str, Any] | None = None,
    candidate_facts: Mapping[str, Any] | None = None,
    repeats: int = REPEATS,
    quality_prompts: int = QUALITY_PROMPTS,
    scorer: str | None = None,
    max_failures: float = 0,
    on_status: Callable[[str], None] = lambda status: None,
) -> Outcome:
    """A side is an address, a launch command, a saved result, or a name that goes with `server.serve`.

    Without `candidate`, `baseline` is the folder of an earlier comparison. Runs are saved in `out` as they end, and the
    same call goes on from there. With no `quality_prompts`, quality is not checked.

    Bad input raises InputError. Once the runs have begun, a server's fault or Ctrl-C gives the finished ones, with
    the reason in the outcome's `error`.
    """
    if scorer and not load.prompts:
        raise InputError("--scorer needs --prompts")
    if repeats < 1:
        raise InputError(f"repeats must be at least 1, not {repeats}")
    given = {"baseline": str(baseline), "candidate": str(candidate)}
    facts = {"baseline": _checked(baseline_facts), "candidate": _checked(candidate_facts)}
    servers = {"baseline": server, "candidate": candidate_server or server}

    if candidate is None:
        stored = dict(zip(ROLES, saved.read_pair(Path(baseline)), strict=True))
    else:
        stored = {role: saved.read_result(Path(text)) for role, text in given.items() if is_saved(text)}
    for role, result in stored.items():
        result.facts = result.facts.model_copy(update=facts[role])
    live = {
        role: live_side(role, given[role], servers[role], load, facts[role], quality_prompts)
        for role in ROLES
        if role not in stored
    }
    if out is None:
        if live:
            raise InputError("a side that is to be measured needs `out`, the folder for its runs")
        found = _report(stored, load, measured=())
        return Outcome(found, None, found.failures(max_failures) or None)

    folder, loads = Path(out), workloads(load) if live else []
    with held(folder):
        runners = {role: Runner(side, loads, folder / f"{role}.json", on_status) for role, side in live.items()}
        results = _begin(folder, stored, runners)
        stopped = _measure(list(runners.values()), repeats, scorer)
        found = _report(results, load, measured=live)
        if stopped:
            stopped += f"\nThe finished runs are kept. To go on, repeat the command with --out {shlex.quote(str(out))}"
        outcome = Outcome(found, folder, stopped or found.failures(max_failures) or None)
        write_atomically(folder / "comparison.json", outcome.to_json(indent=1))
    return outcome


def _checked(facts: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return Facts(**facts or {}).model_dump(exclude_unset=True, exclude_none=True)
    except pydantic.ValidationError as error:
        raise InputError(f"--fact: {explain(error, Facts)[0]}") from None


def _begin(folder: Path, stored: Mapping[str, Result], runners: Mapping[str, Runner]) -> dict[str, Result]:
    """Saves both sides, once each has been checked. The runners go on to fill theirs."""
    for role, result in stored.items():
        path = folder / f"{role}.json"
        if path.exists() and saved.read_result(path).runs not in ([], result.runs):
            raise InputError(f"{path} holds other runs; choose another --out")
    for runner in runners.values():
        runner.check()
    results = {**stored, **{role: runner.result for role, runner in runners.items()}}
    for role, result in results.items():
        result.save(folder / f"{role}.json")
    return results


def _measure(runners: Sequence[Runner], repeats: int, scorer: str | None) -> str | None:
    """Returns why it stopped early."""
    try:
        alternate(runners, repeats)
        if scorer:
            for runner in runners:
                runner.score(scorer)
    except InputError as error:
        return str(error)
    except KeyboardInterrupt:
        return "interrupted"
    return None


def _report(results: Mapping[str, Result], load: LoadOptions, measured: Iterable[str]) -> Report:
    """Only the sides that were `measured` now were meant to meet the load's preset."""
    if results["baseline"].name == results["candidate"].name:
        results = {role: result.model_copy(update={"name": role}) for role, result in results.items()}
    found = report(results["baseline"], results["candidate"])
    found.notes += [note for role in measured for note in unmet_preset(results[role], load)]
    return found
