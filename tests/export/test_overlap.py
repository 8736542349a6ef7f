"""Two targets are verified at once, but shown and reported in their order."""

import threading
import time

import pytest
from support import ROW_NORM, row_norm

from warpsmith.errors import GateFailure
from warpsmith.evaluators.evaluator import Options
from warpsmith.export.overlap import overlapped
from warpsmith.export.verification import Verifier
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target


def verifier(shown, measure=False):
    return Verifier(Options(GPUS["gb300"], measure), shown.append, lambda *counts: shown.append(counts), True)


def test_the_screen_follows_the_first_unfinished_target():
    shown, ahead = [], threading.Event()

    def first(own):
        assert ahead.wait(10)
        own.status("slow")
        own.progress(0, 5)
        return "a"

    def second(own):
        own.status("quick")
        own.progress(1, 2)
        ahead.set()
        return "b"

    assert overlapped(verifier(shown), [first, second]) == ["a", "b"]
    assert shown == ["[1/2] slow", (0, 5), "[2/2] quick"]


def test_targets_that_are_measured_take_turns():
    threads = overlapped(verifier([], measure=True), [lambda _: time.sleep(0.05) or threading.get_ident()] * 3)
    assert len(set(threads)) == 1


def test_a_failure_stops_the_target_behind_it(_isolated):
    compiling, verdicts = threading.Event(), []

    def fails(_):
        assert compiling.wait(60)
        raise GateFailure("wrong")

    def endless(own):
        with own.evaluator(find_target(str(ROW_NORM))) as evaluator:
            evaluator.on_progress = lambda *_: compiling.set()
            slow = row_norm(("import cutlass\n", "import cutlass, time; time.sleep(1000)\n"))
            verdicts.append(evaluator.evaluate(slow))

    with pytest.raises(GateFailure, match="wrong"):
        overlapped(verifier([]), [fails, endless])
    assert all(each.verdict == "error" for each in verdicts)  # left alone, it would fail at the compiler's time limit
