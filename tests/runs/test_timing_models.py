"""Times from different constants are never compared."""

import pytest
from support import ROW_NORM, cli

from warpsmith.evaluators.timing.calibration import recalibrate
from warpsmith.hardware import GPUS

SLOW = {
    "boundary_us": 9,
    "pdl_boundary_us": 8,
    "read_tb_s": 5,
    "copy_tb_s": 4,
    "l2_latency_ns": 900,
    "dram_latency_ns": 2000,
}
OPTIONS = ("--trials", 0, "--gpu", "gb300", "--estimate")


@pytest.fixture
def calibrated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recalibrate(GPUS["gb300"], SLOW, "a slow card", "2026-12-30")


def test_a_run_that_is_resumed_under_a_calibration_is_timed_anew(run_folder, calibrated):
    before = [each["us"] for each in cli("review", run_folder)[0]["candidates"]]
    resumed, _ = cli("optimize", ROW_NORM, "--run-dir", run_folder, *OPTIONS)
    fresh, _ = cli("optimize", ROW_NORM, "--run-dir", "fresh", *OPTIONS)
    assert resumed["start_us"] == fresh["start_us"] and 8 < resumed["best_us"] <= resumed["start_us"]
    listed, _ = cli("review", run_folder)
    assert all(old < 8 < new["us"] for old, new in zip(before, listed["candidates"], strict=True) if old)
    assert listed["gains"][0]["speedup"] == resumed["start_us"] / resumed["best_us"]


def test_a_time_that_is_left_from_other_constants_is_set_aside(run_folder, calibrated):
    cli("kit", run_folder, "--top", 1)
    listed, shown = cli("review", run_folder)
    assert [bool(each["us"]) for each in listed["candidates"]] == [True, False, False, False, True]
    assert listed["gains"][0]["best_us"] > 8 and "timed otherwise" in shown
