"""What lies around the layers of a step: the plugin's seams on our side, and vLLM's launches on upstream's."""

from collections import Counter
from dataclasses import replace

import pytest
from support.timing import GPU, KEEP, tape

from warpsmith.evaluators.step.plan import Call, Part, Plan, Setting, Shared
from warpsmith.evaluators.step.timeline import Tapes, play
from warpsmith.evaluators.timing.constants import centre
from warpsmith.evaluators.timing.tape import Assumed
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3 import step
from warpsmith.models.kimi_k3.config import K3Config
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.speculation import SPECULATIVE
from warpsmith.targets.target import find_target


def around(plan):
    counts = Counter()
    for part in (part for part in plan.parts if part.group != "layers"):
        counts.update([item[0] for item in part.items] * plan.order.count(part.name))
    return counts


def deployment(**changes):
    return Deployment(**{"gpu": "", "arch": "", "tp": 16, "drafts": 7, "rows": (8,), "model": K3Config()} | changes)


def test_our_side_has_the_seams_and_upstreams_has_none():
    plan = step.plan(Setting(), 120)
    ours, theirs = around(plan), around(plan.as_upstreams())
    assert ours - theirs == {
        "projection": 2,
        "verify": 1,
        "draft_keys": 1,
        "draft_embed": 1,
        "draft_attention": 5,
        "draft_mlp": 5,
        "markov": 1,
    }
    assert ours["context projection"] == 1 and not {"attention", "all-reduce and norm", "rejection sampling"} & {*ours}
    assert around(plan.with_calls_of(["projection", "verify"])) == theirs
    assert around(plan.with_calls_of(["projection", *SPECULATIVE])) == ours


@pytest.mark.parametrize("setting", [Setting(drafts=0), Setting(drafts=3, requests=9)], ids=str)
def test_a_step_that_no_seam_serves_is_vllms_on_both_sides(setting):
    plan = step.plan(setting, 16)
    assert around(plan) == around(plan.as_upstreams())


@pytest.mark.parametrize("setting", [Setting(), Setting(8, 3, 8), Setting(16, 1, 1)], ids=str)
def test_the_step_calls_only_variants_that_an_export_has(setting):
    exported = deployment(tp=setting.tp, drafts=setting.drafts, rows=(setting.rows,))
    calls = [item for item, _ in step.plan(setting, 16).repeated() if isinstance(item, Call)]
    assert {each.target for each in calls} > set(SPECULATIVE)
    targets, _ = exported.fitting_targets()
    assert all(each.case.dims in exported.variants_among(each.target, targets) for each in calls)


def test_each_side_plays_its_own_launches():
    part = Part("head", [Shared("ours", Assumed(0))], theirs=[Shared("theirs", Assumed(10**8))])
    ours, theirs = (play(Plan([part], ["head"]), Tapes({}, {}), centre(GPUS["gb300"]), side) for side in (False, True))
    assert [each.parts["head"][0].name for each in (ours, theirs)] == ["ours", "theirs"] and theirs.us() > 5 * ours.us()


def test_only_verification_has_the_batches_that_no_graph_has():
    exported = deployment(rows=(8, 32))
    assert [[dims["requests"] for dims in exported.variants(name)] for name in ("verify", "markov")] == [
        [1, 2, 3, 4],
        [1, 4],
    ]
    assert exported.companions(["draft_mlp", "markov"]) == ["draft_embed", "draft_attention", "projection"]
    assert exported.seams_of(SPECULATIVE) == ["verify", "draft_keys", "draft_layers", "markov"]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"drafts": 0}, "it needs --drafts"),
        ({"rows": (7,)}, "it needs --drafts"),
        ({"tp": 4}, "it needs TP8 or TP16"),
        ({"model": K3Config(vocab_size=160000)}, "vocab_size is 160000"),
    ],
)
def test_a_deployment_that_they_do_not_fit_leaves_them_out(changes, problem):
    exported = deployment(**changes)
    assert problem in exported.misfits("markov")[0] and not {*exported.fitting_targets()[0]} & {*SPECULATIVE}
    assert len(exported.variants("projection")) == 2


@pytest.mark.parametrize("name", SPECULATIVE)
def test_no_layer_of_upstreams_stands_as_their_baseline(name):
    assert {step.baseline(name, case) for case in find_target(name).contract.cases} == {None}


def additions(count):
    return "mov.u32 %r0, %t;" + "add.f32 %r0, %r0, %r0;" * count + KEEP


def test_a_repeated_layer_counts_as_in_a_step_that_is_played_whole():
    calls = {name: Call(name, find_target("attn_res").contract.cases[0]) for name in ("first", "usual", "rare")}
    tapes = Tapes({call.key: tape(additions(1500)) for call in calls.values()}, {})
    order = ["first", *["usual", "usual", "rare"] * 20]
    sampled = Plan([Part(name, [call]) for name, call in calls.items()], order, period=["usual", "rare"])
    whole = Plan([Part(str(i), [calls[name]]) for i, name in enumerate(order)], list(map(str, range(len(order)))))
    exact, twice, once = (play(each, tapes, centre(GPU)).us() for each in (whole, sampled, sampled._replace(period=())))
    assert twice == pytest.approx(exact, rel=0.08) and once > 1.3 * exact


def test_upstreams_recorded_layers_get_the_same_second_round():
    recorded = tape(*[additions(1500 + i) for i in range(3)])
    names, recipe = ["first", "usual", "last"], step.plan(Setting(), 120).upstream
    nodes = [replace(node, part=name) for node, name in zip(recorded.nodes, names, strict=True)]
    plan = Plan([Part(name, []) for name in names], ["first", "usual", "usual", "last"], recipe, period=["usual"])
    parts = play(plan, Tapes({}, {recipe: replace(recorded, nodes=nodes)}), centre(GPU), upstream=True).parts
    [first], [usual], [last] = parts.values()
    assert 1.3 * usual.us < min(first.us, last.us)


def test_no_launch_overlaps_the_end_of_a_graph():
    call = Call("eager", find_target("attn_res").contract.cases[0])
    body = "griddepcontrol.launch_dependents; mov.u32 %r0, 1; nanosleep.u32 2000; griddepcontrol.wait;" + KEEP
    tapes = Tapes({call.key: tape(body, pdl=True)}, {})

    def start(after_graph):
        plan = Plan([Part("layer", [call]), Part("head", [call], after_graph=after_graph)], ["layer", "head"])
        return play(plan, tapes, centre(GPU)).parts["head"][0].start

    assert start(False) < 0 < start(True)
    assert [part.name for part in step.plan(Setting(), 120).parts if part.after_graph] == ["head"]
