"""A failure stays failed, and a pass from weaker gates is given again."""

import contextlib
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import BARRIER, FASTER, WAIT, cli, row_norm

from warpsmith.agent import loop
from warpsmith.agent.controller import RunController
from warpsmith.evaluators import evaluator as evaluator_module
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.runs import counterexamples
from warpsmith.runs.store import Run
from warpsmith.targets.target import find_target

STORED = Path(__file__).parents[1] / "stored"
INVERSE = "    inverse = 0.5"
UNLUCKY = (INVERSE, "    total *= 1 + Float32(load(weight, 1)[0] > 1.2)\n" + INVERSE)
"""Wrong for one case in nine."""


@contextlib.contextmanager
def controller_in(folder, evaluator):
    with Run.open_or_create(folder, evaluator.target, "gb300", "estimated") as run:
        yield RunController(run, evaluator, Mock(), 0)


def seeds_where(evaluator, candidate, full=False):
    """One that it passes, and one that it fails."""
    found = {}
    for seed in range(100):
        found.setdefault(evaluator.evaluate(candidate, seed=seed, full=full).verdict, seed)
        if len(found) == 2:
            return found["pass"], found["fail"]
    raise AssertionError(found)


def test_a_new_seed_does_not_roll_a_failure_again(evaluator, tmp_path, monkeypatch):
    wrong = row_norm(UNLUCKY)
    lucky, unlucky = seeds_where(evaluator, wrong)
    with controller_in(tmp_path / "run", evaluator) as controller:
        start = controller.submit(row_norm(), None, "start", "", full=True)
        monkeypatch.setattr(Evaluator, "seed_for", lambda *_: unlucky)
        first = controller.submit(wrong, start, "a model", "")
    monkeypatch.setattr(Evaluator, "seed_for", lambda *_: lucky)
    wiped = replace(evaluator.options, cache_folder=tmp_path / "empty")
    with Evaluator(evaluator.target, wiped) as fresh, controller_in(tmp_path / "run", fresh) as controller:
        again = controller.submit(
            replace(wrong, kernel=wrong.kernel + "# once more\n"), controller.run.start, "a model", ""
        )
        assert again.verdict.failure.problem == first.verdict.failure.problem
        right = controller.submit(row_norm(FASTER), controller.run.start, "a model", "", full=True)
        assert right is controller.run.best and right.verdict.counterexamples == 1 and len(right.verdict.timings) == 1
    assert len(counterexamples.read(tmp_path / "run")) == 1


def test_only_a_failure_that_none_of_them_shows_is_added(evaluator, tmp_path):
    with controller_in(tmp_path / "run", evaluator) as controller:
        start = controller.submit(row_norm(), None, "start", "", full=True)
        assert controller.submit(row_norm(("count = cfg", "count = = cfg")), start, "a model", "").outcome == "fail"
        assert counterexamples.read(controller.run.folder) == []
        assert [controller.submit(row_norm((line, "")), start, "a model", "").outcome for line in (BARRIER, WAIT)] == [
            "fail"
        ] * 2
        assert len(counterexamples.read(controller.run.folder)) == 1


def test_a_best_that_fails_a_later_counterexample_gives_way(evaluator, tmp_path, monkeypatch):
    wrong = row_norm(UNLUCKY, FASTER)
    lucky, unlucky = seeds_where(evaluator, wrong, full=True)
    with controller_in(tmp_path / "run", evaluator) as controller:
        start = controller.submit(row_norm(), None, "start", "", full=True)
        monkeypatch.setattr(Evaluator, "seed_for", lambda *_: lucky)
        assert controller.submit(wrong, start, "a model", "", full=True) is controller.run.best
        monkeypatch.setattr(Evaluator, "seed_for", lambda *_: unlucky)
        assert controller.submit(row_norm(UNLUCKY), start, "a model", "", full=True).outcome == "fail"
        monkeypatch.setattr(Evaluator, "seed_for", lambda *_: lucky)
        controller.settle(0)
    assert cli("review", tmp_path / "run")[0]["best"] == "c0"
    assert (tmp_path / "run/best/kernel.py").read_text() == row_norm().kernel


def test_a_released_run_is_outdated_until_it_is_judged_again(tmp_path, target_folder):
    subprocess.run(["tar", "-xzf", STORED / "run-2.tar.gz", "-C", tmp_path], check=True)
    listed, shown = cli("review", run := tmp_path / "run")
    assert listed["outdated"] == ["c0", "c2", "c3"] and "pass (outdated)" in shown
    assert cli("review", run, "--show", "best")[0]["outdated"]
    cli("review", run, "--html", tmp_path / "page.html")
    assert "outdated: weaker gates" in (tmp_path / "page.html").read_text()
    shutil.copy(run / "contract.py", target_folder)
    cli("optimize", target_folder, "--run-dir", run, "--trials", 0, "--estimate", "--gpu", "gb300")
    listed, _ = cli("review", run)
    assert listed["best"] == "c3" and not {"c0", "c3"} & set(listed["outdated"])


def test_a_run_of_a_built_in_target_goes_on_under_todays_contract(tmp_path, monkeypatch):
    """Its start reads an unused block, which its own contract never filled with NaN."""
    target = find_target("attn_res")
    old = shutil.copytree(target.folder, tmp_path / "old/attn_res")
    weaker = target.contract.source.replace("def domain(", "def unused(")
    (old / "contract.py").write_text(weaker)
    line = "    if const_expr(not cfg.early_trigger):\n"
    spare = "widened(load_row(gBlocks[7, None], group))"
    reads = f"    rMix = [m + 0.0 * x for m, x in zip(rMix, {spare})]\n"
    wrong = replace(target.candidate(), kernel=target.candidate().kernel.replace(line, reads + line))
    monkeypatch.setattr(Evaluator, "cases", lambda self, *_: self.contract.cases[:1])
    with monkeypatch.context() as earlier:
        earlier.setattr(evaluator_module, "GATES_VERSION", 1)
        earlier.setattr(type(target), "model", target.model)
        with (
            Evaluator(find_target(str(old)), Options(GPUS["gb300"])) as weak,
            controller_in(tmp_path / "run", weak) as controller,
        ):
            assert controller.submit(wrong, None, "start", "", full=True) is controller.run.best
    cli("review", tmp_path / "run", "--approve", "c0")
    refusal, _ = cli(
        "export", tmp_path / "run", "--out", tmp_path / "out", "--rows", 1, "--estimate", "--allow-estimated", status=1
    )
    assert "is nan" in refusal["error"] and len(counterexamples.read(tmp_path / "run")) == 1
    with Evaluator(target, Options(GPUS["gb300"])) as today, controller_in(tmp_path / "run", today) as controller:
        assert controller.run.outdated(controller.run.start) and loop.catch_up(controller)
        assert (
            controller.run.start.outcome == "fail"
            and controller.run.candidate(controller.run.best) == target.candidate()
        )
    cli("review", tmp_path / "run", "--html", tmp_path / "page.html")


@pytest.mark.parametrize("damage", ["cut", "edited"])
def test_they_cannot_be_dropped_unseen(tmp_path, damage):
    counterexamples.keep(tmp_path, [{"name": "a"}, None, {"name": "b"}, {"name": "a"}])
    assert counterexamples.read(tmp_path) == [{"name": "a"}, {"name": "b"}]
    text = (file := tmp_path / counterexamples.FILE).read_text()
    file.write_text(text.partition("\n")[0] + "\n" if damage == "cut" else text.replace('"b"', '"c"'))
    with pytest.raises(ValueError, match=r"truncated|edited"):
        counterexamples.read(tmp_path)
