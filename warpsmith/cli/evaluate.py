from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.targets import upstream
from warpsmith.targets.target import find_target


def evaluate(
    name: common.TargetArgument,
    kernel: common.KernelOption = None,
    full: Annotated[bool, typer.Option("--full", help="All shapes, hidden cases and more schedules.")] = False,
    baselines: Annotated[
        bool, typer.Option("--baselines", help="Also time the shipped kernel, its plain version and upstream's.")
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Show each timed case's critical path, by line.")] = False,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32 - 1, help="Repeat a verdict's inputs and schedules.")
    ] = None,
    *,
    judging: common.EvaluatorGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Give one verdict: compile, synchronization, numerics, time."""
    target = find_target(name)
    if not kernel:
        target.require_kernel()
    options = judging.resolve()

    from warpsmith.cli.terminal import Terminal
    from warpsmith.evaluators import feedback
    from warpsmith.evaluators.evaluator import Evaluator

    with Terminal(as_json) as terminal, Evaluator(target, options) as evaluator:
        candidate = target.candidate(kernel)
        rivals = (
            {
                label: each
                for label, each in target.baselines(options.gpu.arch, options.measure).items()
                if each != candidate
            }
            if baselines
            else {}
        )
        if baselines and "upstream" not in rivals and target.model and (target.upstream() or target.model.has_step):
            if options.gpu.arch in upstream.ARCHITECTURES and (python := upstream.vllm_python()):
                upstream.versions(python)  # the baseline was asked for, so a broken vLLM is an error here
            lacking = "--estimate" if options.gpu.arch in upstream.ARCHITECTURES else "Blackwell"
            terminal.say(f"No upstream baseline: {upstream.problem() or f'it needs {lacking}'}.", "dim")
        evaluator.on_progress = terminal.progress
        terminal.status(f"evaluating {target.name} for {options.gpu.arch}")
        verdict = evaluator.evaluate(candidate, full=full, seed=seed, rivals=rivals)

    if as_json:
        common.emit(verdict.model_dump_json())
        raise typer.Exit(common.EXIT_STATUS[verdict.verdict])
    terminal.verdict(verdict)
    terminal.say(
        "  ".join(f"{gate}: {outcome}" for gate, outcome in verdict.gates.items()) + f"  (--seed {verdict.seed})", "dim"
    )
    timed = [(case, case.timing, case.profile) for case in verdict.cases if case.timing and not verdict.failure]
    if timed:
        rows = [
            [
                case.case,
                feedback.format_time(t),
                f"{t.floor_us:.2f}",
                *(feedback.format_baseline(t, name) for name in rivals),
                str(p.counts) if p else "",
                feedback.causes(p, 2) if p else "",
            ]
            for case, t, p in timed
        ]
        columns = ["case", "time", "floor", *rivals, "counts", "where the time goes, by the estimate"]
        terminal.table(f"Times in us, {evaluator.source} on {verdict.gpu}", columns, rows)
    for case in (case for case, _, known in timed if profile and known):
        terminal.say("\n" + feedback.describe_profile(case, candidate.kernel))
    raise typer.Exit(common.EXIT_STATUS[verdict.verdict])
