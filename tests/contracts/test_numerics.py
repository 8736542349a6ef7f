"""The numerical gate, with torch in the kernel's place."""

import pytest
import torch

from warpsmith.contracts import Write
from warpsmith.contracts.numerics import compare

NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


def problem(got, reference, **options):
    return compare(
        got, *(Write("out", reference(dtype), **options) for dtype in (torch.float64, torch.float32))
    ).problem


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def norm(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def truncated(x, dtype):
    step = 2 ** x.abs().log2().floor() * torch.finfo(dtype).eps
    return ((x / step).trunc() * step).to(dtype)


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32], ids=str)
@pytest.mark.parametrize("rounds", [(), (torch.float32,), (torch.float32, torch.float64)], ids=["no", "one", "both"])
def test_a_large_element_lends_no_rounding_error_to_the_small_ones(dtype, rounds):
    """Whether or not the reference's versions round their result themselves."""
    x = normal(4, 4096) * 40 * torch.finfo(dtype).eps
    x[:, 0] = 400.3

    def reference(precision):
        value = x.to(precision) * 1.01
        return value.to(dtype).to(precision) if precision in rounds else value

    assert problem(reference(torch.float32).to(dtype), reference) is None
    flushed = reference(torch.float32).where(x.abs() > 30 * torch.finfo(dtype).eps, 0)
    assert "out of bounds" in problem(flushed.to(dtype), reference)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_truncation_fails(dtype):
    x = normal(1, 4096).abs() + 1
    assert "biased towards zero" in problem(truncated(norm(x), dtype), lambda precision: norm(x.to(precision)))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("slip", [-(2**-22), 2**-22])
def test_ties_may_all_tip_one_way(dtype, slip):
    """As in an even mix of two inputs, scaled by an approximate reciprocal."""
    pair = (normal(2, 1, 4096).abs() + 1).to(dtype)
    mean = pair.float().mean(0)
    assert problem((mean * (1 + slip)).to(dtype), lambda precision: pair.to(precision).mean(0)) is None


@pytest.mark.parametrize("rows", [1, 64])
def test_a_rounding_too_many_fails_unless_the_contract_has_it(rows):
    a, b, weight = normal(rows, 4096, seed=1), normal(rows, 4096, seed=2), normal(4096, seed=3)

    def reference(precision, rounds=False):
        total = a.to(precision) + b.to(precision)
        return norm(total.bfloat16().to(precision) if rounds else total) * weight.to(precision)

    got = reference(torch.float32, rounds=True).bfloat16()
    assert problem(got, reference)
    assert problem(got, lambda precision: reference(precision, precision == torch.float32)) is None


def test_an_error_within_every_elements_ulp_shows_in_the_rms_of_one_row():
    x = normal(64, 4096)
    step = 2 ** x.abs().log2().floor() * torch.finfo(torch.bfloat16).eps
    got = x.clone()
    got[-1] += 0.45 * step[-1] * normal(4096, seed=1).sign()
    assert "RMS error in one row" in problem(got.bfloat16(), x.to)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_other_orders_of_summation_pass(dtype):
    for seed in range(100):
        x, weight = normal(2, 2048, seed=seed), normal(2048, 2 ** (seed % 8), seed=seed + 100) / 45
        chain = torch.zeros(2, weight.shape[1])
        for part in torch.randperm(2048, generator=torch.Generator().manual_seed(seed)).split(16):
            chain += x[:, part] @ weight[part]
        assert problem(chain.to(dtype), lambda precision, x=x, w=weight: x.to(precision) @ w.to(precision)) is None


def test_what_is_ignored_sets_no_bound_and_an_expected_infinity_passes():
    x = normal(3, 64)
    x[1], x[2, 0] = torch.nan, -torch.inf
    writes, ignored = (
        [Write("out", x.double()), Write("out", x)],
        torch.tensor([[False], [True], [False]]).expand(3, 64),
    )
    assert compare(x.bfloat16(), *writes, ignored).problem is None
    wrong = x.bfloat16()
    wrong[2, 5] *= 1.1
    assert "out[2, 5]" in compare(wrong, *writes, ignored).problem
