"""Every built-in kernel gets a full verdict. That is too long for CI: run `make test-full` when one has changed."""

import pytest

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import built_in_targets


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("target", built_in_targets(), ids=lambda target: target.name)
def test_passes_with_no_finding(target):
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        verdict = evaluator.evaluate(target.candidate(), full=True)
    assert (verdict.verdict, verdict.tier) == ("pass", "full"), (verdict.seed, verdict.failure)
    assert not any(case.findings or case.warnings for case in verdict.cases)
