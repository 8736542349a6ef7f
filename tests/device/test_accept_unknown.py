"""A kernel that the emulator cannot run, accepted on the word of the driver double and a sanitizer double."""

import os

import pytest
from support import WAIT, cli, fake_gpu_environment, row_norm

from warpsmith.evaluators import measure
from warpsmith.evaluators.verdict import Timing
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

UNKNOWN = '    cute.arch.inline_ptx("pmevent 0;")\n'
SANITIZER = """#!/bin/sh
tool=$2; while [ "${1#--}" != "$1" ]; do shift 2; done; "$@"
[ $tool = "$COMPLAINS" ] && echo "SUMMARY: 1 hazard" || echo "SUMMARY: 0 errors"
"""


@pytest.fixture
def with_gpu(monkeypatch, tmp_path):
    (tool := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    tool.chmod(0o755)
    for name, value in (fake_gpu_environment() | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def folder(target_folder):
    (target_folder / "kernel.py").write_text(row_norm((WAIT, WAIT + UNKNOWN)).kernel)
    contract = target_folder / "contract.py"
    contract.write_text(contract.read_text().replace(', make_case(4, 0, "scaled", quick=True, epochs=2)', ""))
    return target_folder


def test_it_needs_a_gpu(folder):
    assert (
        "needs a gb300"
        in cli("evaluate", folder, "--accept-unknown", "--gpu", "gb300", "--estimate", status=2)[0]["error"]
    )


def test_the_flag_is_needed_and_the_sanitizer_has_a_say(folder, with_gpu, monkeypatch):
    assert cli("evaluate", folder, status=1)[0]["verdict"] == "incomplete"
    verdict, _ = cli("evaluate", folder, "--accept-unknown")
    assert verdict["gates"] == {"compile": "pass", "sync": "skipped", "numerics": "pass"}
    assert verdict["timings"][0]["source"] == "measured" and "pmevent (line 25)" in verdict["cases"][0]["unchecked"][0]
    monkeypatch.setenv("COMPLAINS", "memcheck")
    verdict, _ = cli("evaluate", folder, "--accept-unknown", status=1)
    assert verdict["gates"]["sync"] == "fail" and "under memcheck" in verdict["cases"][0]["problem"]


def test_the_flag_excuses_no_race(target_folder, with_gpu):
    (target_folder / "kernel.py").write_text(row_norm((WAIT, "")).kernel)
    assert cli("evaluate", target_folder, "--accept-unknown", status=1)[0]["gates"]["sync"] == "fail"


@pytest.mark.slow
def test_the_review_and_the_manifest_say_so(monkeypatch, tmp_path):
    """With the device's answer given, since each of an export's many cases would start four processes."""

    def on_device(gpu, contract, cases, bundles, passed, seed):
        timings = [Timing(case=c.name, us=5, floor_us=1, source="measured", hardware="gb300") for c in cases]
        timings = [timing if case.timed else None for case, timing in zip(cases, timings, strict=True)]
        return [result.model_copy(update={"timing": t}) for result, t in zip(passed, timings, strict=True)]

    monkeypatch.setattr(measure, "on_device", on_device)
    monkeypatch.setattr(measure, "present_gpu", lambda: GPUS["gb300"])
    monkeypatch.setattr("warpsmith.device.jobs.find_sanitizer", lambda: "compute-sanitizer")
    kernel, run = tmp_path / "kernel.py", tmp_path / "run"
    kernel.write_text(find_target("attn_res").candidate().kernel.replace(WAIT, WAIT + UNKNOWN))
    cli("optimize", "attn_res", "--kernel", kernel, "--run-dir", run, "--trials", 0, "--accept-unknown")
    cli("review", run, "--html", tmp_path / "page.html")
    assert "not checked for races" in (tmp_path / "page.html").read_text()
    review, shown = cli("review", run)
    assert review["candidates"][0]["risks"][0]["code"] == UNKNOWN.strip() and "not checked for races" in shown
    cli("review", run, "--approve", "c0")
    assert "pmevent" in cli("export", run, "--out", tmp_path, "--rows", "8", status=1)[0]["error"]
    manifest = cli("export", run, "--out", tmp_path, "--rows", "8", "--accept-unknown")[0]["manifest"]
    assert manifest["kernels"][0]["verdict"]["gates"]["sync"] == "skipped"
    assert all("pmevent" in variant["unchecked"][0] and variant["triggers_early"] for variant in manifest["variants"])
