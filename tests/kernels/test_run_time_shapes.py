"""Targets as people have them: tensors, a class, float and bool scalars, and a run-time row count."""

import shutil

import pytest
from support import SCALED_ROWS, cli, edited

from warpsmith.buckets import bucket_of
from warpsmith.bundle.format import Extent
from warpsmith.contracts import search
from warpsmith.contracts.layouts import layouts
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.target import find_target


@pytest.fixture(scope="module")
def judge(_isolated):
    with Evaluator(find_target(str(SCALED_ROWS)), Options(GPUS["gb300"])) as opened:
        yield opened


def test_one_binary_is_checked_across_the_whole_range(judge):
    verdict = judge.evaluate(edited(SCALED_ROWS), full=True)
    assert verdict.verdict == "pass", verdict.failure
    assert len({case.fingerprint for case in verdict.cases}) == 1
    assert [case.profile.launches[0].blocks for case in verdict.cases if case.timing] == [1, 64]
    assert search.served_rows(judge.contract)[-2:] == [range(65, 257), range(257, 301)]
    assert "ld.global.v" in judge.bundle(edited(SCALED_ROWS), judge.contract.cases[0]).ptx  # the stride's step is known


@pytest.mark.parametrize(
    "edit",
    [
        (
            "cute.ceil_div(mX.shape[0], self.rows_a_block)",
            "cutlass.min(cute.ceil_div(mX.shape[0], self.rows_a_block), 74)",
        ),
        ("factor * 2.0", "Float32(3.0)"),
        ("-0.5 * doubled", "0.5 * doubled"),
    ],
    ids=["only the last four row counts", "a built-in factor", "an ignored flag"],
)
def test_what_fits_only_the_listed_cases_fails(judge, edit):
    wrong = edited(SCALED_ROWS, edit)
    assert (judge.evaluate(wrong).verdict, judge.evaluate(wrong, full=True).verdict) == ("pass", "fail")


def test_layouts_follow_from_the_scalars(judge):
    assert layouts(judge.contract, judge.contract.cases[0])["x"] == (
        (Extent(("rows",)), 64),
        (Extent(("stride",), divisor=4), 1),
    )


def test_many_rows_have_buckets_of_their_own(tmp_path):
    assert [bucket_of(rows) for rows in (64, 65, 256, 257, 5000)] == [
        "33-64",
        "65-256",
        "65-256",
        "257-1024",
        "4097-16384",
    ]
    tuning, _ = cli("tune", SCALED_ROWS, "--trials", 2, "--estimate", "--storage", tmp_path / "studies.log")
    assert [each["bucket"] for each in tuning["buckets"]] == ["2-8", "65-256"]
    own = shutil.copytree(SCALED_ROWS, tmp_path / "own")
    cli("tune", own, "--trials", 2, "--estimate", "--gpu", "gb300", "--save", "--storage", tmp_path / "studies.log")
    assert set(Candidate.from_folder(own).tuned["gb300"]) == {"1", "2-8", "9-32", "33-64", "65-256", "257-1024"}
    stored = Candidate("", "", {"gb300": {"33-64": {"config": {"a": 1}}, "1": {"config": {"a": 2}}}})
    assert [stored.tuned_for("gb300", each) for each in ("257-1024", "9-32")] == [{"a": 1}, {}]


def test_a_float_scalar_needs_no_domain(target_folder):
    contract, kernel = target_folder / "contract.py", target_folder / "kernel.py"
    text = contract.read_text().replace('{"stride": WIDTH + pad}', '{"stride": WIDTH + pad, "eps": 0.5}')
    contract.write_text(text.replace("+ 1e-5", '+ case.scalars["eps"]'))
    fixed = kernel.read_text().replace("+ 1e-5", "+ 0.5")
    kernel.write_text(fixed.replace("+ 0.5", "+ eps").replace("out, stride", "out, eps, stride"))
    assert "the scalar eps has no range" in str(cli("evaluate", target_folder, "--full", "--estimate")[0]["undeclared"])
    kernel.write_text(fixed)
    cli("evaluate", target_folder, "--full", "--estimate", status=1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"factor": 1.5', '"factor": "1.5"', "the scalar factor must be of one type"),
        ("Range(1, 300)", "Range(1, 100)", "rows is 256; its range must"),
    ],
)
def test_a_contract_that_contradicts_itself(tmp_path, old, new, message):
    contract = shutil.copytree(SCALED_ROWS, tmp_path / "own") / "contract.py"
    contract.write_text(contract.read_text().replace(old, new))
    assert message in cli("evaluate", contract.parent, "--estimate", status=2)[0]["error"]


def test_inspect_shows_the_compiled_code(tmp_path):
    facts, _ = cli("inspect", SCALED_ROWS, "--case", "256", "--gpu", "h100")
    [launch] = facts["launches"]
    assert (launch["grid"], launch["block"], launch["blocks_per_sm"], launch["occupancy"]) == (
        [64, 1, 1],
        [16, 4, 1],
        32,
        1,
    )
    assert ".target sm_90a" in facts["ptx"] and "STG.E.128" in facts["sass"] and launch["registers"] > 0
    assert "unknown case" in cli("inspect", SCALED_ROWS, "--case", "7", status=2)[0]["error"]
    cli("optimize", SCALED_ROWS, "--run-dir", tmp_path / "run", "--trials", 0, "--estimate", "--gpu", "gb300")
    assert cli("inspect", tmp_path / "run", "c0")[0]["config"] == {"rows_a_block": 4}
    (tmp_path / "broken.py").write_text("launch = 1")
    assert "does not compile" in cli("inspect", SCALED_ROWS, "--kernel", tmp_path / "broken.py", status=1)[0]["error"]
