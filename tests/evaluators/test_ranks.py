"""What the gates ask of a kernel that runs on several ranks."""

from dataclasses import replace

import pytest
from support import RANK_SUM

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

SUM = "    store(out + column, sum(parts))"


@pytest.fixture(scope="module")
def verdict_of():
    target = find_target(str(RANK_SUM))

    def evaluate(old="", new=""):
        own = target.candidate()
        assert old in own.kernel
        return evaluator.evaluate(replace(own, kernel=own.kernel.replace(old, new)), seed=1)

    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        yield evaluate


def test_an_all_reduce_passes_and_its_hop_is_counted(verdict_of):
    verdict, gpu = verdict_of(), GPUS["gb300"]
    assert verdict.verdict == "pass" and [case.profile.counts.hops for case in verdict.cases] == [1, 1]
    assert verdict.us > gpu.boundary_us + gpu.nvlink_cycles / gpu.clock_ghz / 1e3


def test_every_rank_must_have_the_same_bits(verdict_of):
    own_first = "    own = load(x + column, 4)\n    store(out + column, own + (sum(parts) - own))"
    assert "same bits on every rank" in verdict_of(SUM, own_first).failure.problem


def test_a_mailbox_must_be_armed_again():
    """In one call, since a later one would read the stale message first."""
    target = find_target(str(RANK_SUM))
    own, case = target.candidate(), replace(target.contract.cases[0], epochs=1)
    spoiled = replace(own, kernel=own.kernel.replace(SUM, f"{SUM}\n    send(box + column, parts[0])"))
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        assert "words of box do not hold the sentinel" in evaluator.check(spoiled, [case], 1)[0].problem


def test_a_rank_that_sends_to_the_wrong_slot_starves_the_others(verdict_of):
    assert "deadlock" in {finding.kind for finding in verdict_of("rank * cfg.width + ", "").failure.findings}
