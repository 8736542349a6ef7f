"""`optimize MODEL`: one run for each target of its decode step, within one budget."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pydantic

from warpsmith.agent.budget import Limits
from warpsmith.cli.terminal import Terminal
from warpsmith.errors import InputError
from warpsmith.evaluators import decode_step
from warpsmith.evaluators.decode_step import Share
from warpsmith.evaluators.evaluator import Options
from warpsmith.files import read_text, write_atomically
from warpsmith.targets.model import Model
from warpsmith.targets.target import Target, find_target

RANKING = "ranking.json"
Outcome = tuple[dict[str, Any], int]
"""A run's JSON, and its exit status."""
_SHARES = pydantic.TypeAdapter(list[Share])


def optimize_step(
    model: Model,
    folder: Path,
    options: Options,
    limits: Limits,
    as_json: bool,
    run: Callable[[Target, Path, Limits], Outcome],
) -> Outcome:
    """Each target in turn gets the part of the remaining budget that it has of the remaining saving."""
    if not model.step:
        raise InputError(f"{model.title} does not describe its decode step; name one of its targets")
    with Terminal(as_json) as terminal:
        shares = _ranking(model, folder, options, terminal)
    rows = [[each.target, *(f"{us:.0f}" for us in (each.us, each.floor_us, each.saving_us))] for each in shares]
    title = f"One decode step at {model.step_setting}, in us estimated on {options.gpu.name}"
    terminal.table(title, ["target", "time", "floor", "could save"], rows)
    left, runs, worst = asdict(limits), [], 0
    for index, share in enumerate(shares):
        if index and min(left["minutes"], left["tokens"], left["dollars"]) <= 0:
            terminal.say(f"The budget is spent before {share.target}. To go on, raise it and give --run-dir {folder}")
            break
        part = share.saving_us / sum(each.saving_us for each in shares[index:])
        counts = (math.ceil(part * max(0, left[what])) for what in ("steps", "tokens"))
        own = Limits(next(counts), part * left["minutes"], next(counts), part * left["dollars"])
        target = find_target(share.target)
        result, status = run(target, folder / target.name, own)
        runs.append({"target": target.name, **result})
        spent = result["spent"] | {"minutes": result["spent"]["seconds"] / 60}
        left, worst = {what: amount - (spent[what] or 0) for what, amount in left.items()}, max(worst, status)
        if status > 1:  # the endpoint, the machine or the user, and so the next run too
            terminal.say(f"To go on with all the targets, run the command again with --run-dir {folder}")
            break
    ranking = [share.model_dump() | {"source": "estimated"} for share in shares]
    return {"run_dir": str(folder.resolve()), "ranking": ranking, "runs": runs}, worst


def _ranking(model: Model, folder: Path, options: Options, terminal: Terminal) -> list[Share]:
    """It is stored, so that a resumed job shares out its budget in the same way."""
    if (folder / RANKING).exists():
        try:
            return _SHARES.validate_json(read_text(folder / RANKING))
        except pydantic.ValidationError:
            raise InputError(f"{folder / RANKING} is damaged; remove it, and it is made again") from None
    names = {Path(entry.target).name for entry in model.step}
    if folder.exists() and (not folder.is_dir() or any(each.name not in names for each in folder.iterdir())):
        raise InputError(f"{folder} is not empty, and is not the folder of an `optimize {model.name}`")
    shares = decode_step.ranked(model.step, options, terminal.status)
    write_atomically(folder / RANKING, _SHARES.dump_json(shares, indent=1))
    return shares
