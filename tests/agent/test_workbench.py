"""What a model can read, copy, try and remember, and a target that has no kernel yet."""

import json
import shutil

from support import BARRIER, FASTER, SCALED_ROWS, cli
from support.fake_llm import ScriptedServer, call


def test_it_reads_the_library_and_the_dsl_but_no_hidden_case(optimize):
    closed = (
        "contract.py",
        "../contract.py",
        "/etc/passwd",
        "warpsmith/models/kimi_k3/targets/attn_res/contract.py",
        "ledger.jsonl",
    )
    server = ScriptedServer(
        [
            call("read", file="warpsmith/"),
            call("read", file="warpsmith.kernels.mma", first_line=2, last_line=3),
            call("grep", text="DEF GRIDDEPCONTROL_WAIT", under="cutlass/"),
            call("read", file="c0/space.toml"),
            call("grep", text="hidden_case"),
            *(call("read", file=name) for name in closed),
        ]
    )
    optimize(server, "chat")
    listing, lines, found, earlier, hidden, *refusals = server.results[: 5 + len(closed)]
    assert "warpsmith/models/kimi_k3/targets/attn_res/kernel.py" in listing and "contract" not in listing
    assert lines.startswith("   2 \n   3 Fragments") and "cutlass/cute/arch/" in found and "warps" in earlier
    assert hidden.startswith("Nothing matches") and all(each.startswith("error: unknown file") for each in refusals)
    system = server.requests[0]["messages"][0]["content"]
    assert all(word in system for word in ("152 SMs", "L2", "prefetch", "shared memory", "does not see the TLB"))
    assert "lane_sum(value: Float32" in system and "llvm.load" not in system


def test_a_copied_library_function_can_be_edited(optimize):
    server = ScriptedServer(
        [
            call("copy_function", name="lane_sum"),
            call("evaluate", reason="Copy"),
            call("copy_function", name="lane_sum"),
        ],
        [call("edit", old="threads_in_group=lanes", new="threads_in_group=16"), call("evaluate", reason="Half")],
    )
    run, _, _ = optimize(server, "chat")
    assert "defines lane_sum already" in server.results[2]
    assert [run.entries[each].outcome for each in ("c1", "c2")] == ["pass", "fail"]
    assert "import dot, load, store\n" in run.candidate(run.entries["c1"]).kernel


def test_experiments_commit_nothing_and_notes_outlast_the_attempt(optimize):
    server = ScriptedServer(
        [
            call("experiment", parameters={"warps": 8}),
            call("experiment", parameters={"warps": 3}),
            call("edit", old=BARRIER, new=""),
            call("experiment"),
            call("note", text="The barrier is needed"),
            call("checkout", candidate="c0"),
            call("edit", old=FASTER[0], new=FASTER[1]),
            call("evaluate", reason="Trigger early"),
            call("history"),
            call("sass", parameters={"warps": 2}, language="ptx", first_line=26, last_line=26),
            call("edit", file="space.toml", old="[2, 4, 8]", new="[4]"),
        ]
    )
    run, _, _ = optimize(server, "chat")
    wider, refused, _, racy, _, _, _, faster, history = server.results[:9]
    assert "warps=8" in wider and "against c0 (" in wider and "critical path" in wider
    assert "space.toml allows" in refused and "fail at the sync gate" in racy
    assert "% against c0" in faster and "round trips" in faster and "its floor of" in faster
    assert "race in shared memory" in history and "c1: Trigger early -> pass" in history
    assert [entry.reason for entry in run.listed()][1] == "Trigger early"
    assert run.entries["c1"].verdict.counterexamples == 1  # the experiment's failure
    assert "block (64, 1, 1)" in server.results[9] and "ld.global" in server.results[9]
    assert "it will not compile: space.toml" in server.results[10]
    assert "The barrier is needed" in server.requests[-1]["messages"][2]["content"]


def test_a_model_writes_the_first_kernel_and_a_stopped_run_goes_on(tmp_path):
    target = shutil.copytree(SCALED_ROWS, tmp_path / "own")
    kernel = (target / "kernel.py").read_text()
    (target / "kernel.py").unlink()
    (target / "space.toml").unlink()
    start = "optimize", target, "--run-dir", tmp_path / "run", "--trials", 0, "--estimate", "--gpu", "gb300"
    assert "has no kernel.py yet" in cli(*start, status=2)[0]["error"]
    wrong, right = (
        kernel.replace("factor * 2.0", "factor"),
        call("edit", old="mOut, factor, flip", new="mOut, factor * 2.0, flip"),
    )
    with ScriptedServer(
        [call("write", content=wrong), call("evaluate", reason="First")], [right, call("evaluate", reason="Mend")]
    ) as server:
        model = "--model", "scripted", "--base-url", server.url
        stopped, _ = cli(*start, *model, "--max-steps", 1, status=1)
        result, _ = cli(*start, *model)
    assert stopped["best"] is None and "no kernel passes the full tier yet" in stopped["stopped"]
    assert "x: cute.Tensor" in json.dumps(server.requests[0]) and "x: input, float32 (rows, 64)" in json.dumps(
        server.requests[0]
    )
    assert result["best"] == "c2" and (tmp_path / "run/best/kernel.py").read_text() == kernel
    cli("review", tmp_path / "run", "--html", tmp_path / "page.html")
    assert [each["verdict"] for each in cli("review", tmp_path / "run")[0]["candidates"]] == [
        "incomplete",
        "fail",
        "pass",
    ]
