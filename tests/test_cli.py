"""The commands, as a user runs them."""

import fcntl
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import BARRIER, ENDLESS, FASTER, cli, command, row_norm, warpsmith
from support.fake_llm import ScriptedServer, call
from support.runs import make_run


@pytest.mark.slow
def test_the_demo(tmp_path):
    result, shown = warpsmith("optimize", "kda_decode", "--trials", 0, "--estimate", "--gpu", "GB300", cwd=tmp_path)
    assert (result["proposer"], result["source"]) == ("replay", "estimated")
    assert result["start_us"] > 1.3 * result["best_us"] > result["floor_us"]
    failed = [each["reason"] for each in result["candidates"] if each["verdict"] != "pass"]
    assert len(result["candidates"]) == 12 and len(failed) == 2 and failed[0].startswith("[planted fault]")
    assert all(
        text in shown for text in ("Only the proposals are replayed", "race in shared memory", "speed-up", "floor")
    )
    again, _ = cli(
        "optimize", "kda_decode", "--trials", 0, "--estimate", "--gpu", "gb300", "--run-dir", result["run_dir"]
    )
    assert again["candidates"] == result["candidates"] and again["spent"]["steps"] == 11


def test_targets():
    listed, _ = warpsmith("targets")
    assert [each["name"] for each in listed] == [
        "attn_res",
        "dense_up",
        "draft_attention",
        "draft_embed",
        "draft_keys",
        "draft_mlp",
        "kda_block",
        "kda_decode",
        "kda_layer",
        "markov",
        "mla_decode",
        "mla_layer",
        "moe_block",
        "moe_experts",
        "moe_front",
        "moe_tail",
        "oproj_allreduce",
        "projection",
        "verify",
    ]
    assert all(Path(each["kernel"]).is_file() for each in listed)


@pytest.mark.parametrize(("turns", "inside"), [(7, True), (16, False)])
def test_a_gain_inside_the_models_error_is_said_to_be(turns, inside, target_folder, evaluator, tmp_path):
    prologue = "range_constexpr(8)", f"range_constexpr({turns})"
    run = make_run(tmp_path / "run", evaluator, row_norm(prologue), [(row_norm(prologue, FASTER), "Early")], full=True)
    result, shown = cli("optimize", target_folder, "--run-dir", run, "--trials", 0, "--estimate", "--gpu", "gb300")
    assert (result["best"], result["inside_model_error"], "inside the timing model's" in shown) == (
        "c1",
        inside,
        inside,
    )


def test_evaluate(target_folder, tmp_path):
    (tmp_path / "faster.py").write_text(row_norm(FASTER).kernel)
    (tmp_path / "racy.py").write_text(row_norm((BARRIER, "")).kernel)
    good, _ = warpsmith("evaluate", target_folder, "--kernel", tmp_path / "faster.py", "--baselines", "--estimate")
    [timing] = good["timings"]
    assert good["gates"] == {"compile": "pass", "sync": "pass", "numerics": "pass"}
    assert timing["floor_us"] < timing["us"] < timing["baselines"]["shipped"] and timing["source"] == "estimated"
    bad, _ = cli("evaluate", target_folder, "--kernel", tmp_path / "racy.py", status=1)
    assert (bad["verdict"], bad["gates"]) == ("fail", {"compile": "pass", "sync": "fail", "numerics": "skipped"})
    shown = subprocess.run(
        command("evaluate", target_folder, "--profile", "--estimate"), capture_output=True, text=True
    )
    assert shown.returncode == 0 and "critical path" in shown.stdout and "estimated on" in shown.stdout


def test_tune_saves_and_a_target_without_a_series_is_only_tuned(target_folder, tmp_path):
    result, shown = cli("optimize", target_folder, "--estimate", cwd=tmp_path)
    assert result["proposer"] == "none" and "only tuned" in shown and result["best_us"] < result["start_us"]
    tuned, _ = cli("tune", target_folder, "--save", "--estimate", cwd=tmp_path)
    evaluated, _ = cli("evaluate", target_folder, "--estimate")
    assert (
        evaluated["timings"][0]["us"]
        == pytest.approx(tuned["buckets"][0]["best"]["us"])
        == pytest.approx(result["best_us"])
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "kda_decod"], "did you mean 'kda_decode'"),
        (["evaluate", "."], "it has no contract.py"),
        (["evaluate", "attn_res", "--gpu", "gb30"], "did you mean 'gb300'"),
        (["evaluate", "attn_res", "--kernel", "missing.py"], "cannot read missing.py"),
        (["optimize", "attn_res", "--run-dir", "."], "is not a run"),
        (["optimize", "attn_res", "--model", "m", "--max-dollars", "1"], "give --prices"),
        (["kit", "--import", "note.txt"], "note.txt is not a whole results file"),
    ],
)
def test_bad_input(arguments, message, tmp_path):
    (tmp_path / "note.txt").write_text("mine")
    result, _ = cli(*arguments, cwd=tmp_path, status=2)
    assert message in result["error"] and [file.name for file in tmp_path.iterdir()] == ["note.txt"]


@pytest.mark.processes
def test_runaway_candidates_are_kept_with_their_verdicts(target_folder, tmp_path):
    def attempt(old, new):
        return [call("checkout", candidate="c0"), call("edit", old=old, new=new), call("evaluate", reason="Try")]

    first = "import cutlass\n"
    turns = [
        attempt(first, "def broken(:\n"),
        attempt(first, "while True: pass\n"),
        attempt(first, "hoard = bytearray(1 << 36)\n"),
        attempt(*ENDLESS),
        attempt(*FASTER),
    ]
    with ScriptedServer(*turns) as server:
        options = ["--model", "scripted", "--base-url", server.url, "--compile-seconds", 12, "--trials", 0]
        result, shown = cli("optimize", target_folder, *options, "--estimate", cwd=tmp_path)
    assert [each["verdict"] for each in result["candidates"]] == ["pass", "fail", "fail", "fail", "incomplete", "pass"]
    assert all(
        text in shown for text in ("SyntaxError", "did not finish in 12 s", "ran out of memory", "instruction budget")
    )
    assert (result["proposer"], result["best"]) == ("model", "c5")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.processes
def test_a_killed_run_resumes_in_the_middle_of_a_turn(target_folder, tmp_path, how):
    slow = ("import cutlass\n", f"import cutlass, time; time.sleep(1.{how:d})\n")
    turn = [call("edit", old=old, new=new) for old, new in (slow, FASTER)] + [call("evaluate", reason="Faster")]
    ledger = tmp_path / "run" / "ledger.jsonl"
    with ScriptedServer(turn) as server:
        arguments = [
            "optimize",
            target_folder,
            "--model",
            "m",
            "--base-url",
            server.url,
            "--run-dir",
            ledger.parent,
            "--trials",
            0,
            "--estimate",
        ]
        with subprocess.Popen(
            command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            while process.poll() is None and not (ledger.exists() and '"c1"' in ledger.read_text()):
                time.sleep(0.02)
            process.send_signal(how)
            assert "Traceback" not in process.stdout.read()
        assert process.returncode in (-signal.SIGKILL, 130) and ledger.read_text().count('"c1"') == 1
        with ledger.open("a") as file:
            file.write('{"event": "verd')
        result, _ = cli(*arguments)
    assert [(each["id"], each["verdict"]) for each in result["candidates"]] == [("c0", "pass"), ("c1", "pass")]
    assert result["best"] == "c1" and len(server.requests) == 2 + 2 and len(server.results) == 3

    with (ledger.parent / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another warpsmith command" in cli(*arguments, status=2)[0]["error"]
    assert "with estimated times on h100" in cli(*arguments, "--gpu", "h100", status=2)[0]["error"]
