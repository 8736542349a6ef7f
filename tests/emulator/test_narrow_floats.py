"""FP8, FP6, FP4 and E8M0 conversions, against each format's definition in exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.ptx import Bench, run

# By name: exponent bits, fraction bits, and the largest finite value.
FORMATS = {"e4m3": (4, 3, 448), "e5m2": (5, 2, 57344), "e2m3": (2, 3, 7.5), "e3m2": (3, 2, 28), "e2m1": (2, 1, 6)}
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=25)
FLOATS = st.lists(st.floats(width=32) | st.floats(-512, 512, width=32), min_size=1, max_size=256)


def magnitudes(name):
    exponent_bits, fraction_bits, largest = FORMATS[name]
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    values = (
        Fraction(f + steps * (e > 0), steps) * Fraction(2) ** (max(e, 1) - bias)
        for e in range(2**exponent_bits)
        for f in range(steps)
    )
    return [value for value in values if value <= largest]


def nearest_code(name, x):
    sign, table = 1 << sum(FORMATS[name][:2]), magnitudes(name)
    if math.isnan(x):
        return sign - 1
    size = Fraction(min(abs(x), float(table[-1])))
    return sign * (math.copysign(1, x) < 0) + min(
        range(len(table)), key=lambda code: (abs(table[code] - size), code % 2)
    )


def convert(instruction, words):
    bench = Bench()
    bench.a[: len(words)] = words
    bench.launch(f"ld.global.u32 %r1, [%mine]; {instruction} st.global.u32 [%mine], %r0;", threads=1024).run()
    assert bench.findings == []
    return bench.a[: len(words)]


def narrowed(opcode, values, bits=8):
    """The first operand goes to the upper half."""
    kind, register = ("u8", "byte") if bits == 4 else ("u16", "%h0")
    body = f".reg .b8 byte; {opcode}.f32 {register}, %r1, 0f00000000; cvt.u32.{kind} %r0, {register};"
    pairs = convert(body, np.array(values, np.float32).view(np.uint32))
    assert not (pairs % (1 << bits)).any()
    return (pairs >> bits).tolist()


def check_rounding(name, values):
    got = narrowed(f"cvt.rn.satfinite.{name}x2", values, 4 if name == "e2m1" else 8)
    assert got == [nearest_code(name, float(value)) for value in values]


@pytest.mark.parametrize("name", FORMATS)
def test_every_tie_and_its_neighbours(name):
    table = np.array(magnitudes(name), np.float32)
    ties = (table[1:] + table[:-1]) / 2
    check_rounding(
        name, [*table, *ties, *-ties, *np.nextafter(ties, np.float32(0)), *np.nextafter(ties, np.float32(np.inf))]
    )


@pytest.mark.parametrize("name", FORMATS)
@SEEDED
@given(FLOATS)
@example([math.nan, math.inf, -math.inf, -0.0, 1e-45, -1e-45, 1e38])
def test_any_float_rounds_to_nearest_and_saturates(name, values):
    check_rounding(name, values)


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_widens_exactly(name):
    table, sign = magnitudes(name), 1 << sum(FORMATS[name][:2])
    kind, register = ("u8", "byte") if name == "e2m1" else ("u16", "%h0")
    body = f".reg .b8 byte; cvt.{kind}.u32 {register}, %r1; cvt.rn.f16x2.{name}x2 %r0, {register};"
    halves = convert(body, [code + sign * negative for negative in (0, 1) for code in range(len(table))])
    assert halves.view(np.float16)[::2].tolist() == [*table, *(-value for value in table)]


def test_fp8_agrees_with_torch_and_relu_clamps():
    x = (torch.randn(1024, generator=torch.Generator().manual_seed(0)) * 100).clamp(-448, 448)
    for name, dtype in (("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)):
        assert narrowed(f"cvt.rn.satfinite.{name}x2", x.tolist()) == x.to(dtype).view(torch.uint8).tolist()
        assert narrowed(f"cvt.rn.satfinite.relu.{name}x2", x.tolist()) == x.relu().to(dtype).view(torch.uint8).tolist()


@SEEDED
@given(st.lists(st.floats(2.0**-127, 2.0**127, width=32), min_size=1, max_size=256))
def test_e8m0_is_the_power_of_two_below_or_above(values):
    below = [math.frexp(value)[1] + 126 for value in values]
    assert narrowed("cvt.rz.satfinite.ue8m0x2", values) == below
    assert narrowed("cvt.rp.satfinite.ue8m0x2", values) == [
        code + (2.0 ** (code - 127) < x) for code, x in zip(below, values, strict=True)
    ]


def test_the_ends_of_e8m0():
    ends = [0, 1e-45, 3e38, math.inf, math.nan]
    assert narrowed("cvt.rp.satfinite.ue8m0x2", ends) == [0, 0, 254, 254, 255]
    assert narrowed("cvt.rp.ue8m0x2", ends) == [0, 0, 255, 255, 255]
    widened = convert("cvt.u16.u32 %h0, %r1; cvt.rn.bf16x2.ue8m0x2 %r0, %h0;", range(255)) << 16
    assert widened.view(np.float32).tolist() == [2.0 ** (code - 127) for code in range(255)]


def test_fixed_point_bytes_with_a_scale_each():
    """The scales are 4 and 1. So 3 and -5 become 48/64 and the least value, -2."""
    body = """mov.b16 %h0, 0x817F; cvt.rn.satfinite.scaled::n2::ue8m0.s2f6x2.f32 %h1, 0f40400000, 0fC0A00000, %h0;
cvt.rn.scaled::n2::ue8m0.bf16x2.s2f6x2 %r0, %h1, %h0; st.global.b16 [%a], %h1; st.global.u32 [%a+4], %r0;"""
    assert run(body, threads=1).a[:2].tolist() == [0x3080, 0x4040C000]
