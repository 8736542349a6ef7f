"""`warpsmith step` without vLLM. tests/upstream has it with upstream's side."""

import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from support import ROW_NORM, cli
from support.timing import tape

from warpsmith.contracts.workload import Workload
from warpsmith.errors import InputError
from warpsmith.evaluators.evaluator import Options
from warpsmith.evaluators.step.plan import Call, Part, Plan, Setting, Shared
from warpsmith.evaluators.step.timeline import Tapes, play
from warpsmith.evaluators.step.timer import StepTimer
from warpsmith.evaluators.timing.constants import centre
from warpsmith.evaluators.timing.tape import Assumed, Node
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3 import shapes, step
from warpsmith.models.kimi_k3.model import MODEL
from warpsmith.search_spaces.in_step import step_objective
from warpsmith.targets.target import find_target


def launched(setting, chosen=()):
    counts = Counter()
    for item, times in step.plan(setting, step.expert_counts(setting)[-1], chosen).as_upstreams().repeated():
        counts[item[0]] += times
    return counts


def test_the_plan_has_all_of_the_model_and_its_drafter():
    counts = launched(Setting())
    assert step.expert_counts(Setting()) == [60, 90, 120] and step.expert_counts(Setting(drafts=0)) == [16]
    layers = {
        "projection": 93,
        "kda_decode": 69,
        "mla_decode": 24,
        "oproj_allreduce": 2,
        "dense_up": 1,
        "moe_block": 92,
        "moe_tail": 0,
    }
    around = {
        "embedding": 2,
        "rejection sampling": 1,
        "Markov steps": 1,
        "all-reduce and norm": 11,
        "down": 5,
    }
    assert {name: counts[name] for name in layers | around} == layers | around
    plain = launched(Setting(drafts=0, requests=16))
    assert (plain["Gumbel sampling"], plain["Markov steps"], plain["embedding"]) == (1, 0, 1)
    whole = launched(Setting(), {"kda_layer"})
    assert (whole["kda_layer"], whole["kda_decode"], whole["moe_block"]) == (68, 1, 24)
    joined = launched(Setting(), {"kda_block"})
    assert (joined["kda_block"], joined["kda_decode"], joined["moe_block"], counts["kda_block"]) == (68, 1, 24, 0)
    assert not any(launched(each, {"kda_block"})["kda_block"] for each in (Setting(8), Setting(16, 3, 2)))


@pytest.mark.parametrize(
    ("setting", "chosen", "blocks"),
    [
        (Setting(), {"moe_front"}, 0),
        (Setting(), {"moe_front", "moe_block"}, 92),
        (Setting(), {"kda_decode"}, 92),
        (Setting(requests=2), {"moe_block"}, 0),
    ],
)
def test_moe_block_stands_aside_for_more_rows_or_a_kernel_of_its_parts(setting, chosen, blocks):
    counts = launched(setting, chosen)
    assert (counts["moe_block"], counts["moe_front"]) == (blocks, 92 - blocks)
    assert counts["oproj_allreduce"] == 93 - blocks + counts["dense_up"] and counts["dense_up"] != counts["dense MLP"]


def test_with_many_experts_one_recorded_moe_stands_for_all():
    plan = step.plan(Setting(8, 0, 64), 613)
    assert (plan.lender, plan.upstream.arguments[-1]) == ("KDA layer", (16, 16, 613, 16, 16, 16))
    assert step.plan(Setting(), 120).upstream.arguments[-1] == (120,) * 6

    def layer(attention, experts):
        nodes = [Node(Assumed(attention), role="kda_decode"), Node(Assumed(experts), role="moe_experts")]
        return [replace(node, name=node.role) for node in nodes]

    parts = {"first": layer(0, 0)[:1], "KDA layer": layer(0, 10**9), "MLA layer": layer(10**8, 0)}
    nodes = [replace(node, part=name) for name, own in parts.items() for node in own]
    plan = plan._replace(parts=[Part(name, []) for name in parts], order=list(parts))
    tapes = Tapes({}, {plan.upstream: replace(tape(""), nodes=nodes)})
    first, kda, mla = play(plan, tapes, centre(GPUS["gb300"]), upstream=True).parts.values()
    assert len(first) == 1 and mla[0].us > 10 * kda[0].us and mla[1].us == kda[1].us > 100
    assert mla[1].end == pytest.approx(mla[0].us + mla[1].us)


@pytest.mark.parametrize("distinct", [16, 60, 120, 128])
def test_routes_touch_exactly_that_many_experts(distinct):
    routes = shapes.routes(8, distinct)
    assert len({each for row in routes for each in row}) == distinct and {len(set(row)) for row in routes} == {
        shapes.TOP
    }


def test_a_layers_floor_counts_the_experts_that_its_rows_touch():
    contract = find_target("kda_layer").contract
    case = contract.cases_for(
        {"ranks": 2, "requests": 1, "tokens": 8, "rows": 8, "num_blocks": 4, "has_prefix": 1, "write_index": -1}, 0
    )[0]
    [call] = Workload(contract, case, 0).begin_calls(1)
    ids, moved = call.buffers["front_ids"].view(call.memory["front_ids"]), []
    for distinct in (16, 120):
        ids.copy_(ids.new_tensor(shapes.routes(8, distinct)))
        moved.append(call.moved_bytes())
    assert moved[0] == contract.moved_bytes(case) and moved[1] - moved[0] == 104 * 3 * 192 * shapes.LATENT * 17 // 32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tp", 4], "TP8 or TP16"),
        (["--requests", 9], "leave the fast path"),
        (["--drafts", 8], "leave the fast path"),
        (["--context", 1 << 21], "the context must be"),
        (["--profile", "KDA"], "KDA layer"),
        (["no-such-run"], "no-such-run"),
    ],
)
def test_a_step_that_is_not_served_is_refused(arguments, message, tmp_path):
    assert message in cli("step", *arguments, "--out", tmp_path / "out", status=2)[0]["error"]


@pytest.fixture
def _small_step(monkeypatch):
    [case] = (each for each in find_target(str(ROW_NORM)).contract.cases if each.name == "4-normal")
    parts = [
        Part("layer", [Call(str(ROW_NORM), case)]),
        Part("head", [Shared("<b>head</b>", Assumed(72_000_000), launches=2)]),
    ]
    monkeypatch.setattr(step, "plan", lambda *_: Plan(parts, ["layer"] * 5 + ["head"]))


@pytest.mark.usefixtures("_small_step")
def test_the_launches_add_up_and_the_trace_has_each(tmp_path):
    report, shown = cli("step", "--out", tmp_path, "--gpu", "gb300")
    ours, (norm, head) = report["ours"], report["ours"]["launches"]
    assert (report["source"], report["upstream"]) == ("estimated", None) and "There is no upstream side" in shown
    assert (norm["calls"], norm["assumed"], head["calls"], head["assumed"]) == (5, False, 2, True)
    assert ours["ms"] == pytest.approx((5 * norm["us"] + 2 * head["us"]) / 1e3) and ours["assumed_ms"] == pytest.approx(
        head["us"] / 500
    )
    assert 72 / GPUS["gb300"].peak_tb_s / 1e3 < report["floor_ms"] < ours["low_ms"] < ours["ms"] < ours["high_ms"]
    slices = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert len(slices) == 7 and slices[-1]["ts"] + slices[-1]["dur"] == pytest.approx(ours["ms"] * 1e3, abs=0.01)
    for track in {each["tid"] for each in slices}:
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(each for each in slices if each["tid"] == track))
    assert "<b>head" not in (page := (tmp_path / "timeline.html").read_text()).replace("\\u003c", "<").replace(
        "\\u003e", ">"
    )
    assert "layer, 5 in a step" in page


@pytest.mark.usefixtures("_small_step")
def test_a_parts_critical_path_adds_up_to_its_time(tmp_path):
    report, shown = cli("step", "--out", tmp_path, "--gpu", "gb300", "--profile", "Layer")
    assert sum(each["us"] for each in report["profile"]) == pytest.approx(report["ours"]["launches"][0]["us"], rel=0.02)
    assert any(each["calls"] and each["calls"][0].startswith("kernel.py:") for each in report["profile"])
    assert "Our critical path" in shown


def test_the_tuner_minimizes_a_whole_step(monkeypatch, tmp_path):
    case = find_target("attn_res").contract.cases[0]
    parts = [Part("layer", [Call("attn_res", case)]), Part("head", [Shared("head", Assumed(72_000_000))])]
    monkeypatch.setattr(step, "plan", lambda *_: Plan(parts, ["layer"] * 5 + ["head"]))
    tune = "--in-step", "--gpu", "gb300", "--trials", 3, "--storage", tmp_path / "studies.log"
    [bucket] = cli("tune", "attn_res", *tune, "--drafts", 0)[0]["buckets"]
    report, _ = cli("step", "--out", tmp_path, "--gpu", "gb300", "--drafts", 0)
    assert bucket["bucket"] == "1" and bucket["before"]["us"] == pytest.approx(report["ours"]["ms"] * 1e3)
    assert len({each["us"] for each in bucket["trials"]}) > 1
    assert bucket["best"]["us"] == min(each["us"] for each in bucket["trials"])
    assert "never launches kda_decode" in cli("tune", "kda_decode", *tune, status=2)[0]["error"]
    assert "no served model" in cli("tune", ROW_NORM, *tune, status=2)[0]["error"]
    assert "--tp goes with --in-step" in cli("tune", "attn_res", "--tp", 8, status=2)[0]["error"]


def test_a_target_that_runs_only_when_asked_for_is_tuned_in_such_a_step():
    timer = StepTimer(MODEL, Options(GPUS["gb300"]), print)
    assert step_objective(timer, Setting(), "kda_block").bucket == "2-8"
    with pytest.raises(InputError, match="never launches kda_block"):
        step_objective(timer, Setting(tp=8), "kda_block")


def test_a_run_of_another_target_is_refused(tmp_path):
    cli("optimize", ROW_NORM, "--run-dir", tmp_path / "run", "--trials", 0, "--estimate")
    assert "never launches row_norm" in cli("step", tmp_path / "run", "--out", tmp_path / "out", status=2)[0]["error"]
    assert "two of these runs" in cli("step", tmp_path / "run", tmp_path / "run", status=2)[0]["error"]
