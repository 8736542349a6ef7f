"""The numerical gate on a plain torch function. A second function plays the kernel."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from warpsmith.contracts.contract import Contract
from warpsmith.contracts.workload import Workload
from warpsmith.errors import InputError

HEAD = "import torch\nfrom torch import bfloat16, float32, int32\nfrom warpsmith.contracts import *\n"


def contract_of(text):
    return Contract(Path("contract.py"), HEAD + text, {})


def problems(contract, kernel, calls=6):
    """Of drawn calls with the most rows. `kernel` takes the tensors, and gives what it writes."""
    case, found = replace(contract.cases[-1], moves=("mixed", "high")), []
    workload = Workload(contract, case, 1)
    for _ in range(calls):
        workload.begin_epoch()
        with workload.as_the_reference_sees_it() as tensors:
            for name, value in kernel(**{key: each for key, each in tensors.items() if key != "scratch"}).items():
                tensors[name].copy_(value)
        found.append(workload.judge().problem)
    return list(filter(None, found))


TOP = contract_of("""
OPERATOR = Operator(
    lambda x: x.float().topk(8)[::-1], {"rows": Range(1, 64)}, {"x": Tensor(bfloat16, ["rows", 256])},
    {"ids": Tensor(int32, ["rows", 8]), "values": Tensor(float32, ["rows", 8])},
)""")


def top(x, flipped=False):
    values, ids = (x.flip(-1) if flipped else x).float().sort(descending=True, stable=True)
    return {"ids": (255 - ids if flipped else ids)[:, :8], "values": values[:, :8]}


def test_either_rule_for_ties_passes_and_a_repeated_index_does_not():
    assert problems(TOP, lambda x, **_: top(x)) == problems(TOP, lambda x, **_: top(x, True)) == []

    def first_with_that_value(x, **_):
        right = top(x)
        return right | {"ids": (x[:, None, :] == right["values"][..., None]).int().argmax(-1)}

    assert len(problems(TOP, first_with_that_value)) == 6
    assert len(problems(TOP, lambda x, **_: top(x.to(torch.float8_e4m3fn)) | {"values": top(x)["values"]})) == 6


@pytest.mark.parametrize("score", ["sigmoid()", "softmax(-1)"])
def test_ties_that_only_fp32_makes_are_ties_too(score):
    router = contract_of(f"""
OPERATOR = Operator(
    lambda x: x.{score}.topk(8).indices, {{"rows": Range(1, 64)}}, {{"x": Tensor(float32, ["rows", 64])}},
    {{"ids": Tensor(int32, ["rows", 8])}},
)""")
    assert problems(router, lambda x, ids: {"ids": top(eval(f"x.{score}"))["ids"]}) == []
    assert problems(router, lambda x, ids: {"ids": top(x)["ids"].roll(1, -1)})


def test_a_threshold_keeps_exactly_its_k_values():
    mask = "x.masked_fill(x < x.topk({}).values[:, -1:], -torch.inf)"
    contract = contract_of(f"""
OPERATOR = Operator(
    lambda x: {mask.format(8)}, {{"rows": Range(1, 64)}}, {{"x": Tensor(float32, ["rows", 64])}},
    {{"y": Tensor(float32, ["rows", 64])}},
)""")
    assert [len(problems(contract, eval(f"lambda x, y: dict(y={mask.format(k)})"))) for k in (7, 8, 9)] == [6, 0, 6]


QUANTIZE = contract_of("""
def run(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / scale).round().to(torch.int8), scale

OPERATOR = Operator(
    run, {"rows": Range(1, 64)}, {"x": Tensor(bfloat16, ["rows", 1024])},
    {"q": Tensor(torch.int8, ["rows", 1024]), "scale": Tensor(float32, ["rows", 1])},
)""")


@pytest.mark.parametrize(
    ("rounding", "error", "passes"), [(torch.round, 2e-7, True), (torch.trunc, 0, False), (torch.round, 2e-4, False)]
)
def test_a_quantizer_may_differ_only_at_ties(rounding, error, passes):
    def kernel(x, **_):
        scale = x.float().abs().amax(-1, keepdim=True) * ((1 + error) / 127)
        return {"q": rounding(x.float() * (1 / scale)), "scale": scale}

    assert len(problems(QUANTIZE, kernel)) == (0 if passes else 6)


def test_a_sample_must_be_the_one_that_its_random_number_gives():
    sampler = contract_of("""
OPERATOR = Operator(
    lambda probs: torch.multinomial(probs, 1), {"rows": Range(1, 32)},
    {"probs": Tensor(float32, ["rows", 20000], Probabilities()), "uniforms": Tensor(float32, ["rows"], Uniform())},
    {"token": Tensor(int32, ["rows"])},
)""")

    def in_fp32(probs, uniforms, token):
        sums = probs.view(len(probs), 200, 100).cumsum(-1)
        sums = (sums + (sums[..., -1].cumsum(-1) - sums[..., -1])[..., None]).flatten(1)
        return {"token": (sums > uniforms[:, None] * sums[:, -1:]).int().argmax(-1)}

    assert problems(sampler, in_fp32) == []
    assert len(problems(sampler, lambda probs, **_: {"token": probs.argmax(-1)})) == 6
    assert len(problems(sampler, lambda **given: {"token": in_fp32(**given)["token"] + 1})) == 6


ATTENTION = """
OPERATOR = Operator(
    lambda q, k, v: ((q.float() @ k.float().T / 8).softmax(-1) @ v.float()).to(q.dtype), {{"rows": Range(1, 64)}},
    {{name: Tensor(bfloat16, [size, 64], Normal(spread=1)) for name, size in zip("qkv", ("rows", 300, 300))}},
    {{"out": Tensor(bfloat16, ["rows", 64])}}, products={},
)"""


@pytest.mark.parametrize(
    ("allowed", "used", "passes"),
    [
        (None, torch.float32, True),
        (None, torch.bfloat16, False),
        ("bfloat16", torch.bfloat16, True),
        ("bfloat16", torch.float8_e4m3fn, False),
    ],
)
def test_products_are_rounded_only_as_far_as_the_operator_allows(allowed, used, passes):
    def kernel(q, k, v, out):
        logits = q.float() @ k.float().T / 8
        weights = (logits - logits.amax(-1, keepdim=True)).exp()
        return {"out": weights.to(used).float() @ v.float() / weights.sum(-1, keepdim=True)}

    assert len(problems(contract_of(ATTENTION.format(allowed)), kernel)) == (0 if passes else 6)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("x.softmax(-1)", "x.exp() / x.exp().sum(-1, keepdim=True)"),
        (
            "x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()",
            "x * (x.square().mean(-1, keepdim=True) + 1e-9).rsqrt()",
        ),
    ],
    ids=["no maximum", "another epsilon"],
)
def test_extreme_rows_show_a_shortcut(right, wrong):
    contract = contract_of(f"""
OPERATOR = Operator(
    lambda x: {right}, {{"rows": Range(1, 64)}}, {{"x": Tensor(float32, ["rows", 256])}},
    {{"y": Tensor(bfloat16, ["rows", 256])}}
)""")
    assert [len(problems(contract, eval(f"lambda x, y: dict(y={each})"))) > 0 for each in (right, wrong)] == [
        False,
        True,
    ]


def test_rows_of_a_cache_that_are_not_written_keep_their_bits():
    scatter = contract_of("""
def run(cache, slots, x):
    cache[slots.long()] = x

OPERATOR = Operator(
    run, {"rows": Range(1, 8), "pool": Slots()},
    {"cache": Tensor(float32, ["pool", 16], in_place=True), "slots": Tensor(int32, ["rows"], Into("pool")),
     "x": Tensor(float32, ["rows", 16])}, {},
)""")
    assert problems(scatter, lambda cache, slots, x: {"cache": cache.index_put((slots.long(),), x)}) == []
    nudged = problems(
        scatter, lambda cache, slots, x: {"cache": cache.nextafter(2 * cache).index_put((slots.long(),), x)}
    )
    assert nudged and "changed where it must not" in nudged[0]


def test_a_reference_that_depends_on_its_types_is_its_own_truth():
    clamp = contract_of("""
OPERATOR = Operator(
    lambda x: x.float() * torch.finfo(x.dtype).eps, {"rows": Range(1, 8)}, {"x": Tensor(bfloat16, ["rows", 64])},
    {"out": Tensor(bfloat16, ["rows", 64])},
)""")
    assert problems(clamp, lambda x, out: {"out": x / 128}) == []
    assert (
        len(problems(clamp, lambda x, out: {"out": x / 120}))
        == len(problems(clamp, lambda x, out: {"out": 0 * x}))
        == 6
    )


SMALL = """OPERATOR = Operator(
    lambda x: x + 1, {{"rows": Range(1, 64), {}}}, {{"x": Tensor(float32, ["rows"])}},
    {{"y": Tensor(float32, ["rows"])}}, {})"""


def test_drawn_sizes_keep_to_the_constraints_and_to_their_bucket():
    contract = contract_of(SMALL.format('"n": Range(1, 200)', 'constraints=["n >= 2 * rows", "n % 4 == 0"]'))
    workload, seen = (
        Workload(
            contract, replace(contract.hidden_case(random.Random(0), range(9, 33)), moves=("low", "mixed", "high")), 0
        ),
        [],
    )
    for _ in range(30):
        workload.begin_epoch()
        seen.append((workload.case.scalars["rows"], workload.case.scalars["n"]))
    assert all(9 <= rows <= 32 and n >= 2 * rows and n % 4 == 0 for rows, n in seen) and {(9, 20), (32, 200)} < set(
        seen
    )


@pytest.mark.parametrize(
    ("axis", "more", "message"),
    [
        ('"stream": 4', "", "'stream' cannot name an axis"),
        ('"n": Range(1, 64)', 'constraints=["n & (n - 1) == 0"]', "a range of evenly spaced values"),
        ("", 'workloads=[{"row": 4}]', "did you mean 'rows'"),
        ("", 'workloads=[{"rows": 65}]', "rows=65, and its range is 1 to 64"),
        ("", 'workloads=[{"rows": 3}], constraints=["rows > 4"]', "breaks the constraint rows > 4"),
    ],
)
def test_a_mistake_in_an_operator_is_named(axis, more, message):
    with pytest.raises(InputError, match=message):
        contract_of(SMALL.format(axis, more))
