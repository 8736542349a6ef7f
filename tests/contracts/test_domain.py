"""What the shared generator draws."""

import random
import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from support import PAGED_SUM

from warpsmith.contracts import Range, chain, draws, search
from warpsmith.contracts.inference import infer
from warpsmith.contracts.workload import Workload
from warpsmith.errors import InputError
from warpsmith.models.kimi_k3.targets.attn_res import contract as attn_res
from warpsmith.models.kimi_k3.targets.projection import contract as projection
from warpsmith.targets.target import built_in_targets, find_target


def calls(name, case_name, seed=0):
    contract = find_target(name).contract
    case = next(case for case in search.tours(contract) if case.name == case_name)
    workload = Workload(contract, case, seed)
    for _ in case.moves:
        workload.begin_epoch()
        yield workload, {name: buffer.view(workload.memory[name]) for name, buffer in workload.buffers.items()}


@pytest.mark.parametrize("target", built_in_targets(), ids=lambda target: target.name)
def test_a_built_in_contract_leaves_nothing_undeclared(target):
    assert (
        infer(target.contract, min(target.contract.cases, key=lambda case: (case.ranks, case.dims["rows"]))).notes == []
    )


def test_a_tour_of_mla_meets_both_ends_and_all_that_is_undefined():
    seen = []
    for workload, tensors in calls("mla_decode", "tp8-3x5-700-mixed-tour"):
        assert workload.memory["cache"].nbytes < 30e6, "only the pages in use are backed"
        cache = tensors["cache"].float()
        seen.append(
            (
                tensors["lengths"].tolist(),
                float(tensors["cache_scale"]),
                int(tensors["slots"].max()),
                cache.isnan().any(),
            )
        )
    lengths, scales, slots, poisoned = zip(*seen, strict=True)
    assert {5, 0, 20_000} <= {n for each in lengths for n in each} and [0, 0, 0] in lengths
    assert {(sum(a) < sum(b)) for a, b in pairwise(lengths)} == {True, False}
    assert (min(scales), max(scales)) == pytest.approx((0.02, 8)) and len(set(scales)) > 4
    assert max(slots) * 576 > 1 << 33 and {bool(each) for each in poisoned} == {True, False}


def test_the_most_rows_meet_the_longest_context():
    contract = find_target("mla_decode").contract
    extremes = search.tours(contract)[-1]
    within = contract.domain(replace(extremes, scalars={"pages": 1 << 14})).ranges["lengths"]
    lengths = draws.tensor(within, (extremes.dims["rows"],), True, extremes.moves[0], random.Random(0))
    assert lengths.tolist() == [0] * 63 + [1 << 20]


@pytest.mark.parametrize(
    ("name", "case", "buffers"),
    [
        ("kda_decode", "tp8-8x1-tour", ["state", "conv_state", "projected"]),
        ("attn_res", "8x8-add-mixed-tour", ["prefix", "delta", "blocks"]),
    ],
)
def test_offsets_pass_32_bits_of_elements(name, case, buffers):
    workload, _ = next(calls(name, case))
    for each in buffers:
        assert workload.call.spreads[each].offsets.max() // workload.buffers[each].dtype.itemsize > 1 << 32


def test_weights_change_between_drawn_calls_and_scratch_stays():
    weights = []
    for workload, tensors in calls(str(PAGED_SUM), "4x6-tour"):
        assert tensors["partial"][0, 0, 0] == workload.number
        tensors["partial"] += 1
        weights.append(float(tensors["scale"]))
    assert len(set(weights)) > 4


@pytest.mark.parametrize("move", draws.MOVES)
def test_every_value_lies_in_its_range(move):
    for seed in range(20):
        values = draws.tensor(Range(8, 1001, step=8, empty=[-1], budget=900), (5,), True, move, random.Random(seed))
        assert set(values.tolist()) <= {-1, *range(8, 1002, 8)}
        ids = draws.tensor(Range(0, 39, distinct=True), (5, 16), True, move, random.Random(seed))
        assert all(len(set(row) & set(range(40))) == 16 for row in ids.tolist())


def test_a_promise_on_an_output_holds_for_garbage_too():
    contract = find_target("moe_front").contract
    workload = Workload(contract, replace(contract.cases[1], moves=("garbage",), epochs=1), 0)
    workload.begin_epoch()
    ids = workload.copies("ids").view(torch.int32).view(-1, 16)
    ids[:] = torch.arange(16)
    assert workload.judge().problem is None
    ids[:, 1] = 0
    assert "ids must be 0 to 895, distinct" in workload.judge().problem


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"lengths": Range', '"lenghts": Range', "did you mean 'lengths'"),
        ("Range(0.01, 4.0)", "Range(4.0, 0.01)", "low <= high"),
        ("Range(0.01, 4.0)", "(0.01, 4.0)", "must hold Range objects"),
        ('case.scalars["pages"] * PAGE, empty', "1 << 40, empty", "cannot hold"),
        ('Pool(["cache"]', 'Pool("cache"', "lists of names"),
        ('{"table": 1}', '{"scale": 1}', "must be an input of int32 or int64"),
        ("undefined=undefined", 'padded=["cache"]', "first dimension must be the 4 rows"),
        ('{"cache": unused}', '{"cache": unused[1:]}', "a mask of"),
        ('{"cache": unused}', '{"cache": unused.int()}', "booleans"),
        ('{"cache": unused}', '{"out": unused}', "unknown constant, input or state 'out'"),
        ('{"cache": unused}', "{cahce: unused}", r"contract.py:\d+: NameError"),
        ("1 << 24", "9", "more slots than their pool"),
        ("1 << 24", "1 << 30", "the limit is 256 GB"),
    ],
)
def test_a_bad_domain_is_named(tmp_path, old, new, message):
    contract = shutil.copytree(PAGED_SUM, tmp_path / "paged_sum") / "contract.py"
    assert old in contract.read_text()
    contract.write_text(contract.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        list(calls(str(contract.parent), "4x6-tour"))


def test_a_chain_refuses_a_settled_buffer_that_the_step_before_wrote():
    first = chain.Step("first", projection, projection.make_case("shared-down-tp16", 1))
    mix = chain.Step("mix", attn_res, attn_res.make_case(1, 4), {"prefix": "first_out"})
    with pytest.raises(ValueError, match="takes prefix as settled, but first has just written it"):
        chain.buffers([first, mix])
    roles = {buffer.name: buffer.role for buffer in chain.buffers([first, replace(mix, links={"delta": "first_out"})])}
    assert roles["mix_blocks"] == "state"


@pytest.mark.parametrize("moves", [("high", "mixed"), ("garbage", "mixed"), ("high", "low", "garbage", "lone")])
def test_even_a_short_sequence_has_nan_in_a_padding_row(moves):
    contract = find_target("attn_res").contract
    for seed in range(5):
        workload = Workload(contract, replace(attn_res.make_case(3, 1, width=256), moves=moves), seed)
        for _ in moves:
            workload.begin_epoch()
        spoiled = workload.buffers["prefix"].view(workload.memory["prefix"]).isnan().any(1)
        assert spoiled.any() and not spoiled.all()
