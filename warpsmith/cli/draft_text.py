"""A draft plan on the terminal."""

from pathlib import Path

from warpsmith.cli.screen import Screen
from warpsmith.search_spaces.drafts import Choice
from warpsmith.serving.draft.plan import Plan


def show(screen: Screen, plan: Plan, folder: Path) -> None:
    label = plan.source + ", SYNTHETIC acceptance" * plan.synthetic_acceptance
    rows = [_trial_row(trial) for trial in sorted(plan.trials, key=lambda trial: trial.block)]
    screen.table(f"Trials: tok/s {plan.objective}, {label}", ["drafts", "sampling", "on at batch", "tok/s"], rows)
    rows = [
        [str(p.batch), str(p.drafts), str(p.rows), f"{p.tokens_a_step:.2f}", f"{p.step_ms:.2f}", f"{p.user_tps:.1f}"]
        for p in plan.best.points
    ]
    screen.table(f"The best, {label}", ["batch", "drafts", "rows", "tokens a step", "ms a step", "tok/s a user"], rows)
    screen.table("Inputs", ["", "from"], [list(pair) for pair in plan.inputs.items()])
    screen.say(f"\n{plan.summary}", "bold")
    for note in plan.notes:
        screen.say(note, "yellow")
    screen.say(f"\nGive vLLM: {plan.arguments}\nThe plot is {folder / 'draft.html'}. To export: --draft-plan {folder}")


def _trial_row(trial: Choice) -> list[str]:
    drafting_at = ", ".join(str(point.batch) for point in trial.points if point.drafts)
    result = f"{trial.tps:.1f}" if trial.tps else trial.problem.split("\n")[0]
    return [str(trial.block), " ".join(trial.options.values()), drafting_at, result]
