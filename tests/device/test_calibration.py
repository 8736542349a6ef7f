"""Imports what a kit measured on a real H100."""

import json
from pathlib import Path

import pytest
from support import cli

from warpsmith.evaluators.timing.calibration import calibrated, path_of
from warpsmith.hardware import GPUS, gpc_layouts

MEASURED = Path(__file__).parents[2] / "benchmarks/measurements/h100.json"
H100 = GPUS["h100"]
FIRST_CEILINGS = "boundary_us", "pdl_boundary_us", "read_tb_s", "copy_tb_s", "l2_latency_ns", "dram_latency_ns"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_card_bears_out_the_shipped_constants():
    result, shown = cli("kit", "--import", MEASURED)
    assert result["estimates"]["pairs"] == 130 and "121 of 130 pairs" in shown and "943 of 943 forms" in shown
    found = calibrated(H100)
    assert found.gpcs == (18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2) == gpc_layouts(H100)[0]
    for name in ("boundary_us", "pdl_boundary_us", "sustained_tb_s", "l2_tb_s", "dram_cycles", "fence_cycles"):
        assert getattr(found, name) == pytest.approx(getattr(H100, name), rel=0.03)


def test_results_with_only_the_first_six_ceilings_import():
    report = json.loads(MEASURED.read_text())
    jobs = report["plan"]["jobs"]
    for title in [title for title in jobs if title in ("instructions", "hop") or title.endswith("emulator")]:
        del jobs[title], report["results"][title]
    ceilings = report["results"]["ceilings"]
    ceilings["ceilings"] = {name: ceilings["ceilings"][name] for name in FIRST_CEILINGS}
    Path("results.json").write_text(json.dumps(report))
    assert len(cli("kit", "--import", "results.json")[0]["ranking"]) == 15
    assert (calibrated(H100).sustained_tb_s, calibrated(H100).l2_tb_s) == (3.15, H100.l2_tb_s)


def test_a_calibration_of_format_1_opens():
    constants = {"boundary_us": 1.2, "pdl_boundary_us": 0.7, "sustained_tb_s": 3.0, "hbm_write_cost": 1.1}
    constants |= {"l2_cycles": 280, "dram_cycles": 650}
    path_of(H100).parent.mkdir()
    path_of(H100).write_text(json.dumps({"format": 1, "card": "H100", "date": "2026-11-02", "constants": constants}))
    assert {name: getattr(calibrated(H100), name) for name in constants} == constants
