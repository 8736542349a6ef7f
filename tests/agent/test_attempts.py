"""The loop, through the real SDK, against a scripted server."""

import json

import git
import pytest
from support import BARRIER, FASTER, WAIT
from support.fake_llm import Raw, ScriptedServer, call, error

both_apis = pytest.mark.parametrize("api", ["chat", "responses"])
IMPROVE = [call("edit", old=FASTER[0], new=FASTER[1]), call("evaluate", reason="Trigger early")]


@both_apis
def test_a_whole_session(optimize, api, tmp_path):
    server = ScriptedServer(
        [
            call("read"),
            call("search_dsl", query="launch dependents"),
            call("search_dsl", query="warpsmith.kernels.gemm"),
            call("profile"),
            call("sass", first_line=25, last_line=25),
        ],
        [call("edit", old=BARRIER, new=""), call("evaluate", reason="No barrier")],
        [call("checkout", candidate="best"), *IMPROVE],
        [
            call("edit", file="space.toml", old="[2, 4, 8]", new="[2, 8]"),
            call("evaluate", reason="Fewer"),
            call("tune"),
        ],
    )
    run, ending, budget = optimize(server, api, dollars=100)
    read, found, module, profile, sass, _, racy, _, _, faster, _, _, tuned = server.results
    assert "  24 " + WAIT in read and "cute.arch.griddepcontrol_launch_dependents(" in found
    assert run.library.device["warpsmith.kernels.gemm"].strip() in module
    assert "memory latency" in profile and "values = load(x" in profile and "LDG.E.128" in sass
    assert "fail at the sync gate" in racy and "kernel.py:28" in racy
    assert "floor" in faster and "x as fast" in faster and "rows 2-8: warps=" in tuned
    assert [entry.outcome for entry in run.entries.values()] == ["pass", "fail", "pass", "pass", "pass"]
    assert (ending.status, run.best.id) == (0, "c4") and run.best.verdict.us < run.start.verdict.us

    repo = git.Repo(tmp_path / "run" / "candidates.git")
    repo.git.fsck("--strict")
    assert [commit.summary for commit in repo.iter_commits("best")][1:3] == ["Fewer", "Trigger early"]
    assert "-" + BARRIER.rstrip() in repo.git.show("c1") and repo.commit("c1").author.name == "scripted"
    assert FASTER[1] in (tmp_path / "run" / "best" / "kernel.py").read_text()

    assert ending.cause == "done"  # after two more attempts that finish at once
    assert budget.total("tokens") == 7 * 1100 and budget.total("dollars") == pytest.approx(7 * 1.26)
    assert "thought 4" in json.dumps(server.history) and "temperature" not in server.requests[0]
    assert "hidden_case" not in json.dumps(server.requests)


@both_apis
def test_bad_replies_are_answered_and_survived(optimize, api):
    server = ScriptedServer(
        [
            ("edit", '{"old": "x'),
            call("evaluat"),
            call("edit", old="nowhere", new=""),
            call("read", file="contract.py"),
        ],
        "A reply that was cut o",
        Raw(200, "<html>"),
        [call("checkout", candidate="c9")],
        error(429, "slow down"),
        error(500, "oops"),
        IMPROVE,
    )
    run, ending, _ = optimize(server, api, dollars=100)
    expected = [
        "not valid JSON",
        "did you mean 'evaluate'",
        "occurs 0 times",
        "unknown file",
        "unknown candidate",
    ]
    assert [text in result for text, result in zip(expected, server.results, strict=False)] == [True] * 5
    assert "cut off" in json.dumps(server.history) and '{\\"old\\": \\"x"' not in json.dumps(server.history)
    assert (ending.status, run.best.id) == (0, "c1")


def test_a_model_that_only_talks_is_stopped(optimize):
    _, ending, budget = optimize(ScriptedServer(*["hello"] * 9), dollars=100)
    assert "no idea left" in ending.reason and budget.total("steps") == 2 * 3


@both_apis
def test_a_bad_key_loses_nothing_and_is_never_stored(optimize, api, tmp_path):
    server = ScriptedServer([IMPROVE[0]], error(401, "Incorrect API key: dummy-key-1234"))
    run, ending, _ = optimize(server, api)
    assert ending.status == 2 and "rejected the key; check $OPENAI_API_KEY" in ending.reason
    assert server.keys[0] == "Bearer dummy-key-1234" and "dummy-key" not in ending.reason
    assert not any(b"dummy-key" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert run.best.id == "c1" and "had not yet evaluated" in run.best.reason


@pytest.mark.parametrize(
    ("limit", "steps"), [({"steps": 2}, 2), ({"tokens": 3000}, 3), ({"dollars": 1.0}, 1), ({"minutes": 0}, 0)]
)
def test_each_budget_stops_the_run_and_counts_across_a_resume(optimize, limit, steps):
    for expected in (steps, 0):
        server = ScriptedServer(*[[call("read")]] * 9)
        _, ending, _ = optimize(server, **limit)
        assert len(server.requests) == expected and f"{next(iter(limit))} is spent" in ending.reason


def test_a_full_context_starts_afresh_from_the_run(optimize):
    server = ScriptedServer(IMPROVE, error(400, "This model's maximum context length is 8192 tokens"))
    _, ending, _ = optimize(server)
    fresh = server.briefings[1][2]["content"]
    assert ending.status == 0 and "c1: Trigger early -> pass" in fresh and "launch_dependents" in fresh


def test_a_fast_kernel_that_fails_a_hidden_case_is_not_promoted(optimize):
    wider = call("edit", file="space.toml", old="default = 2", new="default = 8")
    cheat = [wider, call("edit", old="row * stride", new="row * cfg.width"), call("evaluate", reason="Assume it")]
    run, _, _ = optimize(ScriptedServer(IMPROVE, cheat))
    assert run.entries["c2"].verdicts["quick"].us < run.entries["c1"].verdicts["quick"].us
    assert (run.entries["c2"].outcome, run.best.id) == ("fail", "c1")
