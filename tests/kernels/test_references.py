"""The float64 references against the model's equations, written out again one element at a time."""

import math

import pytest
import torch

from warpsmith.contracts.numerics import compare
from warpsmith.contracts.workload import Workload
from warpsmith.models.kimi_k3 import maths
from warpsmith.models.kimi_k3.targets.mla_decode import contract as mla
from warpsmith.targets.target import find_target


def inputs_and_writes(target, case_name):
    contract = find_target(target).contract
    case = next(case for case in contract.cases if case.name == case_name)
    workload = Workload(contract, case, seed=3)
    workload.begin_epoch()
    tensors = {name: buffer.view(workload.memory[name]) for name, buffer in workload.buffers.items()}
    return {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}, contract.reference(
        case, tensors, torch.float64
    )


def sig(x):
    return 1 / (1 + math.exp(-x))


def test_kda_verify_for_one_head():
    t, (out, window, *states) = inputs_and_writes("kda_decode", "tp16-4x8")
    request, head, width = 2, 4, 768
    slots, accepted = t["slots"][request].tolist(), int(t["accepted"][request])
    own = slice(128 * head, 128 * head + 128)
    history = list(t["conv_state"][slots[0], accepted - 1 : accepted + 2])
    state = t["state"][slots[accepted - 1], head].clone()
    for token, row in enumerate(t["projected"][8 * request : 8 * request + 8]):
        history.append(row[: 3 * width])
        q, k, v = (
            torch.nn.functional.silu(
                sum(t["conv_weight"][kind, tap, own] * history[tap - 4].view(3, width)[kind, own] for tap in range(4))
            )
            for kind in range(3)
        )
        q, k = q / math.sqrt(q @ q + 1e-6) / math.sqrt(128), k / math.sqrt(k @ k + 1e-6)
        f = t["w_fb"][own] @ row[4 * width : 4 * width + 128] + t["dt_bias"][own]
        for key in range(128):
            state[:, key] *= math.exp(-5 * sig(math.exp(t["a_log"][head]) * float(f[key])))
        state += torch.outer(sig(row[4 * width + 128 + head]) * (v - state @ k), k)
        o = state @ q
        expected = t["norm_weight"] * o / math.sqrt(o @ o / 128 + 1e-5) * row[3 * width :][own].sigmoid()
        torch.testing.assert_close(out.value[8 * request + token, head], expected)
        torch.testing.assert_close(states[token].value[request, head], state)
        assert states[token].index[request] == slots[token]
    assert torch.equal(window.value[request], torch.stack(history[1:])) and window.index[request] == slots[0]


def test_attn_res_for_one_row():
    t, (out, prefix) = inputs_and_writes("attn_res", "8x4-add")
    sources = [*t["blocks"][5, :4], (t["prefix"][5] + t["delta"][5]).bfloat16().double()]
    weights = [math.exp(s @ (t["norm_weight"] * t["qk_weight"]) / math.sqrt(s @ s / 7168 + 1e-5)) for s in sources]
    mix = sum(weight * source for weight, source in zip(weights, sources, strict=True)) / sum(weights)
    assert out.value[5].tolist() == pytest.approx(
        (t["output_weight"] * mix / math.sqrt(mix @ mix / 7168 + 1e-5)).tolist()
    )
    assert torch.equal(prefix.value[5], sources[-1])


@pytest.mark.parametrize("family", ["normal", "mixed", "outliers"])
def test_mla_passes_wherever_its_allowed_roundings_fall(family, monkeypatch):
    """A kernel that folds a scale in before it rounds draws other errors than the faithful version."""
    case, plain = mla.make_case(16, 8, 8, 64, family), maths.rounded
    for seed in range(10):
        values = mla.generate(case, torch.Generator().manual_seed(seed))
        tensors = {name: value() if callable(value) else value for name, value in values.items()}
        exact, faithful = (mla.reference(case, tensors, dtype)[1] for dtype in (torch.float64, torch.float32))
        with monkeypatch.context() as patch:
            patch.setattr(maths, "rounded", lambda x: plain(1.37 * x) / 1.37)
            got = mla.reference(case, tensors, torch.float32)[1].value
        assert compare(got.bfloat16(), exact, faithful).problem is None
        got[0, 0] *= 1.25
        assert compare(got.bfloat16(), exact, faithful).problem
