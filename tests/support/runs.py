"""Builds a run from given candidates, through the real controller."""

from unittest.mock import Mock

from warpsmith.agent.controller import RunController
from warpsmith.runs.store import Run


def make_run(folder, evaluator, start, children, *, full=False, trials=0):
    """`children` are (candidate, reason), each with the start as its parent. With `trials`, the last is tuned."""
    with Run.open_or_create(folder, evaluator.target, evaluator.gpu.name, evaluator.source) as run:
        controller = RunController(run, evaluator, Mock(), trials)
        last = first = controller.submit(start, None, "start", "The kernel to start from", full=True)
        for candidate, reason in children:
            last = controller.submit(candidate, first, "a model", reason, full=full)
        if trials:
            controller.tune(last, trials)
    return folder
