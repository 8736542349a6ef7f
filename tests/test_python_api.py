"""`optimize` as a Python user calls it."""

import math

import pytest
from support import FASTER, ROW_NORM, cli
from support.fake_llm import ScriptedServer, call

import warpsmith
from warpsmith import EvaluatorOptions, Limits, ModelOptions, Observer, SearchOptions, optimize, optimize_step

ESTIMATED = EvaluatorOptions(gpu="gb300", estimate=True)


def test_every_public_name_exists():
    assert [getattr(warpsmith, name).__name__ for name in warpsmith.__all__] == warpsmith.__all__


def test_a_run_is_silent_and_gives_what_the_command_prints(tmp_path, capfd):
    class Promotions(Observer, list):
        def judged(self, entry, verdict, promoted):
            self += [entry.id] * promoted

    with ScriptedServer([call("edit", old=FASTER[0], new=FASTER[1]), call("evaluate", reason="Faster")]) as server:
        model, search, promoted = ModelOptions("m", server.url), SearchOptions(trials=0), Promotions()
        result = optimize(ROW_NORM, tmp_path, model=model, search=search, evaluator=ESTIMATED, observer=promoted)
    assert capfd.readouterr() == ("", "")
    assert (result.best, result.status, promoted) == ("c1", 0, ["c0", "c1"])
    assert result.floor_us < result.best_us < result.start_us
    assert FASTER[1] in (result.run_dir / "best/kernel.py").read_text()
    printed, _ = cli("optimize", ROW_NORM, "--run-dir", tmp_path, "--trials", 0, "--estimate", "--gpu", "gb300")
    same = result.model_dump(mode="json", include={"run_dir", "best", "best_us", "cases", "candidates"})
    assert same.items() <= printed.items()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda folder: optimize("kda_decod", folder), "did you mean 'kda_decode'"),
        (lambda folder: optimize_step("k4", folder), "unknown model 'k4'"),
        (lambda folder: optimize(ROW_NORM, folder, limits=Limits(minutes=math.nan)), "minutes cannot be nan"),
        (lambda folder: optimize(ROW_NORM, folder, search=SearchOptions(lineages=0)), "lineages must be at least 1"),
        (lambda folder: optimize(ROW_NORM, folder, search=SearchOptions(hints=["Fuse"])), "needs --model"),
        (lambda folder: optimize(ROW_NORM, folder, model=ModelOptions("m", "https://m.invalid")), "needs the prices"),
    ],
)
def test_bad_input_raises_before_anything_is_written(tmp_path, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(tmp_path / "run")
    assert not list(tmp_path.iterdir())
