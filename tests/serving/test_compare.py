import json
import math
import shlex
import signal
import socket
import subprocess
import sys
import time

import pytest
from support import cli, command
from support.fake_server import FakeServer
from support.serving import flag, launch_line, result, save_pair, starts

from warpsmith.errors import InputError
from warpsmith.serving.ab import figures
from warpsmith.serving.ab.results import Request, Run
from warpsmith.serving.ab.saved import read_pair
from warpsmith.serving.compare import LoadOptions, compare

AGENT = ("--preset", "agent", "--input-tokens", 128, "--output-tokens", 8, "--turns", 3, "--pause-seconds", 0.02)
SMALL = (*AGENT, "--concurrency", 1, "--tasks", 1)
CALLS = 1 + 3 + 3
"""Of a SMALL run: the warm-up, the turns and the helpers."""


@pytest.fixture
def prompts(tmp_path):
    lines = [{"prompt": "a b", "answer": "ok"}, {"messages": [{"role": "user", "content": "c"}], "answer": "no"}]
    (path := tmp_path / "prompts.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, lines)).encode("utf-8-sig"))
    return path


def test_figures_leave_out_prefill_idle_time_and_failures():
    requests = [
        Request(task=0, start=0, first_token=5, latency=7, output_tokens=201),
        Request(task=0, start=20, first_token=1, latency=3, output_tokens=101, warm=True),
        Request(task=1, start=1, first_token=5, latency=7, output_tokens=101),
        Request(task=2, start=0, first_token=1, latency=99, output_tokens=3, error="cut"),
    ]
    found = figures.of_run(Run(load="x", repeat=0, at="", requests=requests))
    assert (found["decode_tps"], found["total_decode_tps"]) == pytest.approx((400 / 6, 400 / 5))
    assert (found["p50_tps"], found["p90_tps"]) == pytest.approx((50, 50))
    assert (found["cold_ttft_s"], found["warm_ttft_s"], found["task_s"]) == (5, 1, (23 + 7) / 2)


@pytest.mark.filterwarnings("error")
def test_intervals_are_students_and_welchs():
    """The quantiles are from a table of Student's t at 97.5%: 12.706, 4.303 and 2.776 for 1, 2 and 4 degrees."""

    def runs(*logarithms):
        return [math.exp(each) for each in logarithms]

    def logarithms(figure):
        return pytest.approx([math.log(each) for each in (figure.value, *figure.interval)], abs=1e-4)

    def around(centre, half_width):
        return [centre, centre - half_width, centre + half_width]

    slow, fast = runs(4.1, 3.9, 4.0), runs(4.9, 5.0, 5.1)  # each has a standard deviation of 0.1
    assert logarithms(figures.mean(slow)) == around(4, 4.303 * 0.1 / math.sqrt(3))
    assert logarithms(figures.ratio(fast, slow)) == around(1, 2.776 * 0.1 * math.sqrt(2 / 3))
    # Only the side that varies gives degrees of freedom: 1, where a pooled variance would have 4.
    assert logarithms(figures.ratio(runs(4.9, 5.1), runs(4, 4, 4, 4))) == around(1, 12.706 * 0.1)
    assert logarithms(figures.mean(runs(4, 4, 4))) == around(4, 0)
    assert logarithms(figures.ratio(runs(5, 5), runs(4, 4, 4))) == around(1, 0)
    assert figures.mean([1]).interval is None and figures.ratio(fast, [1]).interval is None


def test_agents_are_closed_loop_and_both_sides_get_the_same_prompts(tmp_path):
    with FakeServer(vllm=False) as a, FakeServer(drafts=2) as b:
        options = (*AGENT, "--concurrency", 2, "--tasks", 2, "--repeats", 2, "--out", tmp_path, "--baseline-gpus", 8)
        found, shown = cli("compare", a.url + "/v1", b.url, *options, "--fact", "candidate.gpus=16", "--fact", "gpu=X")
    assert sorted(str(r["messages"]) for r in a.requests) == sorted(str(r["messages"]) for r in b.requests)
    assert not any("cache_salt" in each for each in a.requests) and all("cache_salt" in each for each in b.requests)
    assert set(a.keys) == {"Bearer none"}  # and not $OPENAI_API_KEY
    followed = [(early, late) for early in b.spans for late in b.spans if _continues(early[0], late[0])]
    assert len(followed) == 2 * 2 * 9 and all(early[2] <= late[1] for early, late in followed)
    order = sorted((span[1], name) for name, server in (("a", a), ("b", b)) for span in server.spans)
    assert "".join(name for _, name in order) == "a" * 14 + "b" * 28 + "a" * 14

    [load] = found["loads"]
    assert set(load["speedups"]) == set(figures.KINDS) and all(each["interval"] for each in load["speedups"].values())
    assert (load["baseline"]["requests"], load["baseline"]["failed"], load["baseline"]["runs"]) == (24, 0, 2)
    assert load["candidate"]["acceptance_length"] > 1.3 and load["baseline"]["acceptance_length"] is None
    assert "GPU count 8 against 16" in load["headline"] and load["headline"] in shown
    assert found["candidate"]["facts"]["vllm"] == "0.35.0" and found["candidate"]["gpu_hours"] > 0
    assert cli("compare", tmp_path)[0]["loads"] == found["loads"]


def test_a_comparison_from_python(tmp_path, prompts, capsys):
    load, statuses = LoadOptions(prompts=str(prompts), output_tokens=5), []
    with FakeServer() as a, FakeServer(drafts=2) as b:
        with pytest.raises(InputError, match="needs `out`"):
            compare(a.url, b.url, load=load)
        options = {"candidate_facts": {"gpus": 16}, "repeats": 1, "quality_prompts": 2}
        outcome = compare(a.url, b.url, out=str(tmp_path / "ab"), load=load, on_status=statuses.append, **options)
    [pairing] = outcome.report.loads
    assert outcome.error is None and pairing.quality.verdict == "pass" and pairing.speedups["decode_tps"].value > 0
    assert outcome.report.candidate.facts.gpus == 16 and "candidate: prompts-1, run 1" in statuses
    assert compare(outcome.folder).report.loads == [pairing] and capsys.readouterr() == ("", "")
    assert json.loads((outcome.folder / "comparison.json").read_text()) == json.loads(outcome.to_json())


def _continues(early, late):
    return (
        len(early["messages"]) < len(late["messages"])
        and late["messages"][: len(early["messages"])] == early["messages"]
    )


def test_real_prompts_add_agreement_and_the_pass_rate(tmp_path, prompts):
    code = "import json, sys; line = json.load(sys.stdin); sys.exit(line['answer'] not in line['output'])"
    options = ("--prompts", prompts, "--output-tokens", 5, "--repeats", 1, "--scorer")
    with FakeServer() as a, FakeServer(drafts=2) as b, FakeServer(word="wrong") as c:
        scorer = shlex.join([sys.executable, "-c", code])
        [same] = cli("compare", a.url, b.url, *options, scorer, "--out", tmp_path / "same")[0]["loads"]
        [other] = cli("compare", a.url, c.url, *options, scorer, "--out", tmp_path / "other", status=1)[0]["loads"]
        broken, _ = cli(
            "compare", a.url, b.url, *options, scorer.replace("answer", "x"), "--out", tmp_path / "same", status=1
        )
    assert (same["greedy_agreement"], same["baseline"]["pass_rate"], same["candidate"]["pass_rate"]) == (1, 0.5, 0.5)
    assert (other["greedy_agreement"], other["candidate"]["pass_rate"]) == (0, 0)
    assert "drafts 0 against 2" in same["headline"] and "warm_ttft_s" in same["speedups"]
    assert "the scorer broke on prompt 1" in broken["error"] and broken["loads"] == [same]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("cut", "cut short"), ("error", "500"), ("slow", "no whole reply in 3 s"), ("garbage", "no chat completion")],
)
def test_a_failed_request_is_counted_and_fails_the_comparison(tmp_path, fault, words):
    with FakeServer() as a, FakeServer() as b:
        b.fault = {3: fault}.get
        options = (a.url, b.url, *SMALL, "--repeats", 2, "--timeout", 3 if fault == "slow" else 100, "--out", tmp_path)
        found, shown = cli("compare", *options, status=1)
        cli("compare", *options, "--max-failures", 0.1)
    [load] = found["loads"]
    assert (load["candidate"]["requests"], load["candidate"]["failed"], load["candidate"]["runs"]) == (12, 1, 2)
    assert words in found["error"] and "1 of 12" in load["headline"] and "error: candidate" in shown
    assert len(b.requests) == 2 * CALLS  # the second command had nothing left to run
    assert cli("regress", tmp_path, "--tolerance", 100, status=1)[0]["cases"][0]["case"] == "requests"


@pytest.mark.parametrize(
    ("fault", "words"), [("die", "no answer from"), ("reset", "were reset"), ("empty", "an empty scrape")]
)
def test_a_broken_server_stops_it_and_the_finished_runs_are_kept(tmp_path, fault, words):
    with FakeServer() as a:
        with FakeServer() as b:
            b.fault = {CALLS + 3: fault}.get
            found, _ = cli("compare", a.url, b.url, *SMALL, "--repeats", 2, "--out", tmp_path, status=1)
        assert words in found["error"] and f"--out {tmp_path}" in found["error"]
        assert [[bool(run.problem) for run in side.runs] for side in read_pair(tmp_path)] == [[False], [False, True]]
        with FakeServer(port=int(b.url.rsplit(":")[-1])):
            again, _ = cli("compare", a.url, b.url, *SMALL, "--repeats", 2, "--out", tmp_path, "--max-failures", 1)
        refusal, _ = cli("compare", a.url, a.url, *SMALL, "--out", tmp_path, status=2)
    [load] = again["loads"]
    assert (load["baseline"]["runs"], load["candidate"]["runs"], load["candidate"]["requests"]) == (2, 2, 18)
    assert load["candidate"]["failed"] == (5 if fault == "die" else 0) and "choose another --out" in refusal["error"]


def test_a_dead_endpoint_is_found_before_the_other_runs(tmp_path):
    with FakeServer() as a, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{unused.getsockname()[1]}"
        refusal, _ = cli("compare", a.url, dead, *SMALL, "--out", tmp_path, status=2)
    assert f"no answer from {dead}" in refusal["error"] and not a.requests


def test_keys_go_only_to_their_side_and_into_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "sk-theirs-123")
    with FakeServer() as a, FakeServer(key="sk-theirs-123") as b:
        assert "--key-env" in cli("compare", a.url, b.url, *SMALL, "--out", tmp_path, status=2)[0]["error"]
        cli("compare", a.url, b.url, *SMALL, "--repeats", 1, "--out", tmp_path, "--candidate-key-env", "THEIR_KEY")
    assert set(a.keys) == {"Bearer none"} and set(b.keys) == {"Bearer sk-theirs-123"}
    assert not any("sk-theirs" in file.read_text() for file in tmp_path.iterdir())


def test_launch_commands_alternate_and_leave_no_server(tmp_path):
    line = "HF_TOKEN=hf_secret " + launch_line(
        diary := tmp_path / "diary", "-tp", 16, "--dtype=bfloat16", "--revision", "abc"
    )
    found, _ = cli(
        "compare", "Stock", "ours", "--serve", line, *SMALL, "--repeats", 2, "--out", out := tmp_path / "out"
    )
    ours = {"decode_backend": "latency_specialized", "warpsmith": {}}
    assert [flag(argv, "--additional-config") for argv in starts(diary)] == [None, ours, ours, None]
    facts = found["candidate"]["facts"]
    assert (facts["gpus"], facts["precision"], facts["weights"]) == (16, "bfloat16", "abc")
    assert facts["settings"] == {"additional_config": ours} and found["baseline"]["name"] == "stock"
    assert facts["plugin"] == "export 0123abcd: layers:1x8, layers:2x8" and not found["baseline"]["facts"]["plugin"]
    assert not any("hf_secret" in file.read_text() for file in out.iterdir())


def test_a_server_that_does_not_start_shows_its_log(tmp_path):
    good, bad = launch_line(tmp_path / "diary"), launch_line(tmp_path / "diary", "--refuse-drafts", 0)
    found, _ = cli("compare", good, bad, *SMALL, "--out", tmp_path / "out", status=1)
    assert "exited with status 1" in found["error"] and "out of memory" in found["error"]
    assert found["loads"][0]["baseline"]["runs"] == 1


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_launched_server(tmp_path, sign):
    line = launch_line(diary := tmp_path / "diary")
    arguments = command("compare", line, line, *SMALL, "--pause-seconds", 100, "--out", tmp_path / "out")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        while not (diary.exists() and diary.read_text()) and process.poll() is None:
            time.sleep(0.1)
        time.sleep(1)
        process.send_signal(sign)
        shown = process.communicate(timeout=100)[0]
    assert process.returncode == 1 and "interrupted" in shown and "Traceback" not in shown and len(starts(diary)) == 1


def test_saved_results_say_how_they_differ(tmp_path):
    old, new = result([223, 224], 1, "a", gpus=8, context=8192), result([403, 404], 4, "b", 7, 6, gpus=16, context=4096)
    save_pair(tmp_path, old, new)
    [load] = cli("compare", tmp_path / "baseline.json", tmp_path / "candidate.json")[0]["loads"]
    assert set(load["differences"]) == {"GPU count", "context limit", "concurrency", "drafts"}
    assert all(text in load["headline"] for text in ("1.81x", "SYNTHETIC", *load["differences"]))
    assert "differ in GPU count" in cli("regress", tmp_path, status=2)[0]["error"]


@pytest.mark.parametrize(
    ("rates", "status"), [([90, 90.5, 90.2], "slower"), ([80, 99, 115], "same"), ([110, 111, 110], "faster")]
)
def test_regress_gates_on_the_whole_interval(tmp_path, rates, status):
    save_pair(tmp_path, result([100, 100.5, 99.8], name="a"), result(rates, name="b"))
    files = tmp_path / "baseline.json", tmp_path / "candidate.json"
    found, _ = cli("regress", *files, "--junit", tmp_path / "junit.xml", status=status == "slower")
    assert found["cases"][0]["status"] == status and found["source"] == "measured"
    assert ("<failure" in (tmp_path / "junit.xml").read_text()) == (status == "slower")


def test_a_trace_is_played_as_written(tmp_path):
    helpers = [{"input_tokens": 2, "output_tokens": 3}] * 2
    turns = [{"input_tokens": 30, "output_tokens": 4, "subrequests": helpers, "pause_seconds": 0.3}]
    (trace := tmp_path / "t.jsonl").write_text(json.dumps({"shared_tokens": 10, "turns": [*turns, helpers[0]]}))
    with FakeServer() as a:
        cli("compare", a.url, a.url, "--trace", trace, "--repeats", 1, "--out", tmp_path / "out")
    sent = read_pair(tmp_path / "out")[0].runs[0].requests
    assert [(r.input_tokens, r.output_tokens, r.warm) for r in sent] == [(40, 4, False), *[(46, 3, True)] * 3]
    assert sent[2].start < sent[1].start + sent[1].latency <= sent[3].start - 0.3


@pytest.mark.parametrize(
    ("option", "text", "words"),
    [
        ("--trace", '\n{"turns": [{"input_token": 1}]}', ":2: unknown key 'input_token'; did you mean 'input_tokens'?"),
        (
            "--trace",
            '{"turns": [{"input_tokens": "1,024", "output_tokens": 1}]}',
            ":1: turns.input_tokens: Input should",
        ),
        ("--prompts", '{"prompt": "a", "max_token": 3}', ":1: unknown key 'max_token'; did you mean 'max_tokens'?"),
        ("--prompts", '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ("--prompts", '{"prompt": "a"}\n{"prompt": "b', ":2: each line must be one JSON object"),
        ("--prompts", "\n", "has 0 tasks"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, option, text, words):
    (path := tmp_path / "file.jsonl").write_text(text)
    with FakeServer() as a:
        assert words in cli("compare", a.url, a.url, option, path, "--out", tmp_path / "out", status=2)[0]["error"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("stock", "ours"), "--serve"),
        (("stok", "ours"), "did you mean 'stock'"),
        (("python x.py", "python y.py"), "{port}"),
        (("a.json", "b.json"), "cannot read a.json"),
        (("stock", "ours", "--serve", "x serve", "--preset", "agents"), "did you mean 'agent'"),
        (("stock", "ours", "--fact", "gpuz=1"), "unknown key 'gpuz'"),
    ],
)
def test_bad_usage(tmp_path, arguments, words):
    assert words in cli("compare", *arguments, "--out", tmp_path, status=2)[0]["error"]


@pytest.mark.parametrize(("state", "words"), [("none", "without warpsmith's plugin"), ("off", "none of its kernels")])
def test_ours_is_not_measured_unless_the_plugin_is_active(tmp_path, state, words):
    line = launch_line(tmp_path / "diary", "--plugin", state)
    found, _ = cli("compare", "stock", "ours", "--serve", line, *SMALL, "--out", tmp_path / "out", status=1)
    assert words in found["error"] and found["loads"][0]["candidate"]["runs"] == 0


def test_the_rust_frontend_is_vllm_too(tmp_path):
    with FakeServer(vllm="vllm-frontend-rs", drafts=2) as server:
        found, _ = cli("compare", server.url, server.url, *SMALL, "--repeats", 1, "--out", tmp_path)
    assert all(each["cache_salt"] and each["ignore_eos"] for each in server.requests)
    assert found["loads"][0]["candidate"]["acceptance_length"] and found["candidate"]["facts"]["vllm"] == "0.35.0"


@pytest.mark.parametrize(
    ("block", "reports", "counts", "warm"),
    [
        (16, True, False, True),
        (16, False, True, True),
        (1536, True, True, False),
        (1536, False, True, False),
        (16, False, False, False),
    ],
)
def test_warm_needs_a_cache_hit(tmp_path, block, reports, counts, warm):
    with FakeServer(block=block) as server:
        server.reports_hits, server.counts_hits = reports, counts
        found, shown = cli("compare", server.url, server.url, *SMALL, "--repeats", 1, "--out", tmp_path)
    measured = found["loads"][0]["baseline"]["figures"]
    assert ("warm_ttft_s" in measured, "neither warm nor cold" in shown) == (
        warm,
        not warm,
    ) and "cold_ttft_s" in measured
