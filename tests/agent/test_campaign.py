"""Lineages, the archive and the rules of a long run, against a scripted server."""

import json
import random
import threading
import time

import kills
import pytest
from support import BARRIER, FASTER, ROW_NORM, cli, row_norm
from support.fake_llm import ScriptedServer, call, edits, error
from support.runs import make_run

from warpsmith.agent import archive, attempt
from warpsmith.agent.campaign import Search
from warpsmith.agent.lineages import STALLS, Lineages
from warpsmith.agent.memory import TRIED_SHOWN
from warpsmith.errors import ToolFault
from warpsmith.runs import hints
from warpsmith.runs.store import Run

IMPROVE = [call("edit", old=FASTER[0], new=FASTER[1]), call("evaluate", reason="Trigger early"), call("finish")]
LONGER = ("import cutlass\n", "import cutlass\n_ = {}\n")
BROKEN = ("import cutlass\n", "import cutlass\nundefined_{}\n")


def test_each_attempt_starts_afresh_with_the_same_prefix_and_a_bounded_list(optimize):
    racy = [call("edit", old=BARRIER, new=""), call("evaluate", reason="No barrier"), call("finish")]
    server = ScriptedServer(racy, afterwards=edits(*BROKEN))
    optimize(server, steps=2 * TRIED_SHOWN + 8, dollars=1000)
    first, second, *_, last = server.briefings
    assert first[:2] == last[:2] and "Already tried" not in first[2]["content"]
    assert "c1: No barrier -> fail at the sync gate: race in shared memory" in second[2]["content"]
    assert "critical path" in second[2]["content"] and BARRIER in second[2]["content"]
    assert last[2]["content"].count(" -> fail") == TRIED_SHOWN and len(server.briefings) > TRIED_SHOWN + 2


def test_a_lineage_widens_then_stalls_and_a_new_one_takes_its_place(optimize):
    server = ScriptedServer(IMPROVE, afterwards=edits(*LONGER))
    run, ending, _ = optimize(server, steps=1 + 2 * STALLS + 1, dollars=1000)
    narrow = ["Make case 4-normal faster" in each[2]["content"] for each in server.briefings]
    assert narrow == [True, True, False, False, True]
    first, second = Lineages(run).all.values()
    assert (first.dropped, first.head.id, len(first.attempts)) == (True, "c1", 1 + STALLS)
    assert (second.dropped, second.founder.id, run.best.id, ending.cause) == (False, "c1", "c1", "budget")


def test_lineages_run_side_by_side_and_keep_to_the_budget(optimize):
    together, model = threading.Barrier(3, timeout=100), edits(*LONGER)

    def meet(request):
        together.wait()
        return model(request)

    server = ScriptedServer(meet, meet, meet, afterwards=model)
    run, _, budget = optimize(server, search=Search(lineages=3), steps=11, dollars=1000)
    assert len(server.requests) == budget.total("steps") == 11 and not together.broken
    assert len({entry.attempt for entry in run.entries.values()}) == len(run.entries) > 4
    assert all(entry.outcome == "pass" for entry in run.entries.values())
    assert len({record["lineage"] for record in run.ledger.events("attempt")}) == 3


def test_every_paid_for_call_is_made_on_resuming_though_the_budget_is_spent(optimize, monkeypatch):
    together = threading.Barrier(2, timeout=100)

    def die(*_):
        together.wait()
        raise ToolFault("killed")

    with monkeypatch.context() as patch:
        patch.setattr(attempt, "call_tool", die)
        run, ending, _ = optimize(ScriptedServer(afterwards=edits(*LONGER)), search=Search(lineages=2), dollars=1000)
    assert (ending.reason, list(run.entries)) == ("killed", ["c0"])
    server = ScriptedServer()
    run, ending, _ = optimize(server, search=Search(lineages=1), steps=2, dollars=1000)
    assert sorted(entry.reason for entry in run.listed()[1:]) == ["Edit 1", "Edit 2"]
    assert (ending.cause, server.requests) == ("budget", [])


def test_new_lineages_start_from_each_approach(evaluator, tmp_path):
    slower = row_norm((BARRIER, BARRIER + BARRIER + "    _ = 0\n"))
    make_run(tmp_path, evaluator, row_norm(), [(slower, "Slower"), (row_norm(FASTER), "Faster")], full=True)
    with Run(tmp_path) as run:
        assert [entry.id for entry in archive.archive(run)] == ["c2", "c0"]
        assert run.best.approach == "1 launch, block barriers, shuffles, a PDL trigger"
        lineages = Lineages(run)
        assert [lineages.found().founder.id for _ in range(6)] == ["c2", "c0", "c2", "c2", "c0", "c2"]


def test_a_new_structure_is_tuned_before_it_is_judged(optimize):
    """With its default it is far slower than its parent, and with its other value faster."""
    knob = call(
        "edit",
        file="space.toml",
        old="default = 2",
        new="default = 2\n[parameters.waits]\nvalues = [0, 100]\ndefault = 100",
    )
    waits = call("edit", old=BARRIER, new=BARRIER + "    for _ in cutlass.range_constexpr(cfg.waits):\n    " + BARRIER)
    server = ScriptedServer([knob, waits, *IMPROVE])
    run, _, _ = optimize(server, trials=6)
    assert run.entries["c1"].quick_us > run.start.quick_us > run.entries["c2"].quick_us
    assert "Working copy, from c2" in server.briefings[1][2]["content"] and run.entries["c2"].author == "tuner"


def test_of_two_equally_fast_kernels_the_shorter_wins(evaluator, tmp_path):
    padding, comment = (
        ("import cutlass\n", "import cutlass\n_ = 1 + 1\n"),
        "  # a long prologue, which waits for the weights",
    )
    padded, uncommented = row_norm(FASTER, padding), row_norm(FASTER, padding, (comment, ""))
    children = [(uncommented, "No comment"), (row_norm(FASTER), "Shorter"), (row_norm(), "Shortest, and slower")]
    with Run(make_run(tmp_path, evaluator, padded, children, full=True)) as run:
        assert [record["id"] for record in run.ledger.events("verdict") if record["promoted"]] == ["c0", "c2"]
        assert run.entries["c3"].outcome == "pass" and run.entries["c3"].length < run.best.length


def test_it_stops_near_the_floor_and_says_so(optimize, evaluator):
    faster = evaluator.evaluate(row_norm(FASTER), full=True)
    server = ScriptedServer(IMPROVE, afterwards=edits(*LONGER))
    _, ending, _ = optimize(server, search=Search(near_floor=1.001 * faster.us / faster.floor_us))
    assert ending.cause == "floor" and "near the floor" in ending.reason and len(server.requests) == 1


def test_hints_and_earlier_kernels_reach_the_model(evaluator, tmp_path):
    make_run(tmp_path / "earlier", evaluator, row_norm(), [(row_norm(FASTER), "Faster")], full=True)
    (tmp_path / "junk").mkdir()
    (tmp_path / "junk" / "run.json").write_text("{")

    def hint_meanwhile(_):
        hints.add(tmp_path / "run", "Try a cluster")
        return [call("read")]

    with ScriptedServer(hint_meanwhile) as server:
        options = ("--model", "m", "--base-url", server.url, "--trials", 0, "--estimate", "--run-dir", tmp_path / "run")
        result, _ = cli("optimize", ROW_NORM, *options, "--hint", "Mind the banks")
    first, second = server.briefings
    assert FASTER[1] in first[1]["content"] and "Mind the banks" in first[2]["content"]
    assert server.history[-1] == {"role": "user", "content": "A hint from the user: Try a cluster"}
    assert "- Try a cluster" in second[2]["content"] and result["stopped_by"] == "done"
    assert cli("hint", tmp_path / "run", "More")[0]["hints"] == ["Mind the banks", "Try a cluster", "More"]
    assert "is not a run" in cli("hint", tmp_path / "junk" / "x", "More", status=2)[0]["error"]


def test_an_outage_and_a_time_out_are_sat_out(optimize):
    def too_slow(_):
        time.sleep(4)
        return [call("finish")]

    server = ScriptedServer(error(429, "slow down"), too_slow, IMPROVE)
    run, ending, budget = optimize(server, endpoint={"timeout_s": 3}, dollars=100)
    assert (ending.status, run.best.id, budget.total("steps")) == (0, "c1", 3)
    down = ScriptedServer(afterwards=error(503, "down"))
    _, ending, _ = optimize(down, search=Search(outage_seconds=0.5), dollars=100)
    assert (ending.status, ending.cause) == (3, "error") and "down" in ending.reason


def test_the_key_reaches_neither_a_file_nor_the_sandbox(optimize, tmp_path, capfd):
    leak = call("edit", old="import cutlass\n", new="import os\nraise ValueError(dict(os.environ))\n")
    server = ScriptedServer("Your key is dummy-key-1234", [leak, call("evaluate", reason="dummy-key-1234")])
    run, _, _ = optimize(server, dollars=100)
    assert "TMPDIR" in run.entries["c1"].verdict.failure.problem and "dummy-key" not in json.dumps(server.requests)
    assert not any(b"dummy-key" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert "dummy-key" not in "".join(capfd.readouterr())


@pytest.mark.processes
def test_kills_at_random_moments_lose_and_double_nothing(tmp_path):
    assert kills.campaign(tmp_path / "run", 3, random.Random(0)) > 3
