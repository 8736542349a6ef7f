from unittest import mock

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from support import BARRIER, row_norm

from warpsmith.evaluators.verdict import MIN_ESTIMATED_GAIN
from warpsmith.search_spaces.tuner import tune


def space(extra):
    return (
        f'constraints = ["warps != 4"]\n[parameters.warps]\nvalues = [2, 4, 8]\ndefault = 2\n[parameters.safe]\n{extra}'
    )


SLOW = "    for _ in cutlass.range_constexpr(9 * cfg.safe):\n    " + BARRIER


@pytest.mark.parametrize(
    ("edits", "problem"),
    [
        ([(BARRIER, SLOW)], "sync gate"),
        # Fast and right on the timed case, and wrong on a hidden one.
        ([(BARRIER, BARRIER + SLOW), ("row * stride", "row * (stride if cfg.safe else cfg.width)")], "numerics gate"),
    ],
)
def test_an_infeasible_configuration_never_wins(evaluator, tmp_path, edits, problem):
    candidate = row_norm(*edits, space=space("values = [false, true]\ndefault = true"))
    tuning = tune(evaluator, candidate, tmp_path / "studies.log", trials=10)
    [bucket] = tuning.buckets
    assert len(bucket.trials) == 4 and all(trial.config["warps"] != 4 for trial in bucket.trials)
    assert all((trial.us is None and problem in trial.problem) != trial.config["safe"] for trial in bucket.trials)
    assert bucket.best.config["safe"]
    [default] = [trial.us for trial in bucket.trials if trial.config == {"warps": 2, "safe": True}]
    fastest = min(trial.us for trial in bucket.trials if trial.us)
    assert bucket.best.us == (fastest if default > MIN_ESTIMATED_GAIN * fastest else default)
    assert tuning.candidate.tuned == {"gb300": {"2-8": {"config": bucket.best.config, "source": "estimated"}}}
    assert evaluator.evaluate(tuning.candidate, full=True).us == pytest.approx(bucket.best.us)


def test_a_stored_study_goes_on_where_it_was_killed(evaluator, tmp_path):
    storage, seen = tmp_path / "studies.log", []
    tune(evaluator, row_norm(), storage, trials=2, on_trial=seen.append)
    with storage.open("a") as file:
        file.write('{"op_code":4,"worker')
    tune(evaluator, row_norm(), storage, trials=5, on_trial=seen.append)
    assert sorted(trial.config["warps"] for trial in seen) == [2, 4, 8]
    [summary] = optuna.get_all_study_summaries(JournalStorage(JournalFileBackend(str(storage))))
    assert summary.best_trial.value == min(trial.us for trial in seen)


def test_nothing_wins_when_nothing_passes(evaluator, tmp_path):
    tuning = tune(evaluator, row_norm((BARRIER, "")), tmp_path / "studies.log", trials=2)
    assert tuning.buckets[0].best is None and tuning.candidate.tuned == {}


def test_the_current_configuration_competes_though_a_killed_tuner_had_begun_it(evaluator, tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/studies.db"
    fastest = tune(evaluator, row_norm(), tmp_path / "journal", 3).candidate
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(evaluator, "check", mock.Mock(side_effect=KeyboardInterrupt))
        tune(evaluator, fastest, url, 2)
    [bucket] = tune(evaluator, fastest, url, 2).buckets
    assert bucket.before and bucket.before.us and bucket.best == bucket.before
