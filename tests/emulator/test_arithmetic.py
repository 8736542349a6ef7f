"""Instructions against independent references: numpy, torch, and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from support.ptx import Bench, run

N = 1024
EDGES = [
    0,
    1,
    2,
    31,
    32,
    33,
    0x7FFFFFFF,
    0x80000000,
    0xFFFFFFFF,
    0x7F800000,
    0xFF800000,
    0x7F7FFFFF,
    0x00800000,
    0x007FFFFF,
    0x3F800000,
    0x3F808000,
    0x3F818000,
    0x477FF000,
    0x33000000,
    0x40200000,
    0xC0200000,
]


def operands():
    values = np.random.default_rng(0).integers(0, 1 << 32, (3, N), dtype=np.uint32)
    values[:, N // 2 :] = np.random.default_rng(1).normal(0, 9, (3, N // 2)).astype(np.float32).view(np.uint32)
    values[:2, : len(EDGES) ** 2] = np.array(np.meshgrid(EDGES, EDGES), np.uint32).reshape(2, -1)
    return values


def apply(instruction, values, **options):
    """Runs an instruction from %r1, %r2 and %r3 into %r0."""
    bench = Bench(**options)
    bench.a[: 3 * N] = values.ravel()
    loads = " ".join(f"ld.global.u32 %r{i + 1}, [%mine+{4 * N * i}];" for i in range(3))
    bench.launch(f"{loads} {instruction} st.global.u32 [%mine], %r0;", threads=N).run()
    assert bench.findings == []
    return bench.a[:N]


def signed(x):
    return x - (x >> 31 << 32)


@pytest.mark.parametrize(
    ("instruction", "reference"),
    [
        ("mad.lo.s32 %r0, %r1, %r2, %r3;", lambda a, b, c: a * b + c),
        ("mul.hi.u32 %r0, %r1, %r2;", lambda a, b, c: a * b >> 32),
        ("mul.hi.s32 %r0, %r1, %r2;", lambda a, b, c: signed(a) * signed(b) >> 32),
        (
            "mul.wide.s32 %d0, %r1, %r2; shr.s64 %d0, %d0, 20; cvt.u32.u64 %r0, %d0;",
            lambda a, b, c: signed(a) * signed(b) >> 20,
        ),
        ("div.s32 %r0, %r1, %r2;", lambda a, b, c: int(Fraction(signed(a), signed(b))) if b else -1),
        ("rem.u32 %r0, %r1, %r2;", lambda a, b, c: a % b if b else -1),
        ("min.s32 %r0, %r1, %r2;", lambda a, b, c: min(signed(a), signed(b))),
        ("shl.b32 %r0, %r1, %r2;", lambda a, b, c: a << min(b, 32)),
        ("shr.s32 %r0, %r1, %r2;", lambda a, b, c: signed(a) >> min(b, 32)),
        ("shf.r.wrap.b32 %r0, %r1, %r2, %r3;", lambda a, b, c: (b << 32 | a) >> c % 32),
        ("bfe.u32 %r0, %r1, 5, 9;", lambda a, b, c: a >> 5 & 511),
        ("bfe.s32 %r0, %r1, 5, 9;", lambda a, b, c: (a >> 5 & 511) - (a >> 4 & 512)),
        ("bfi.b32 %r0, %r1, %r2, 8, 4;", lambda a, b, c: b & ~0xF00 | (a & 15) << 8),
        ("prmt.b32 %r0, %r1, %r2, 0x7610;", lambda a, b, c: a & 0xFFFF | b & 0xFFFF0000),
        ("lop3.b32 %r0, %r1, %r2, %r3, 0xEA;", lambda a, b, c: a & b | c),
        ("sub.cc.u32 %r4, %r1, %r2; subc.u32 %r0, %r3, 0;", lambda a, b, c: c - (a < b)),
        ("mad.lo.cc.u32 %r4, %r1, %r2, %r3; madc.hi.u32 %r0, %r1, %r2, 0;", lambda a, b, c: a * b + c >> 32),
        (
            "dp2a.hi.u32.u32 %r0, %r1, %r2, %r3;",
            lambda a, b, c: c + (a & 0xFFFF) * (b >> 16 & 255) + (a >> 16) * (b >> 24),
        ),
        (
            "dp4a.s32.s32 %r0, %r1, 0xFF000002, %r3;",
            lambda a, b, c: c + 2 * (signed(a << 24 & 0xFFFFFFFF) >> 24) - (signed(a) >> 24),
        ),
        ("mad24.hi.u32 %r0, %r1, %r2, %r3;", lambda a, b, c: (a % 2**24 * (b % 2**24) >> 16) + c),
        ("mul24.lo.s32 %r0, %r1, -3;", lambda a, b, c: -3 * (a % 2**24 - (a & 2**23) * 2)),
        ("slct.u32.s32 %r0, %r1, %r2, %r3;", lambda a, b, c: a if signed(c) >= 0 else b),
        ("clz.b32 %r0, %r1;", lambda a, b, c: 32 - a.bit_length()),
        ("brev.b32 %r0, %r1;", lambda a, b, c: int(f"{a:032b}"[::-1], 2)),
        ("cvt.sat.s8.s32 %r0, %r1;", lambda a, b, c: max(-128, min(127, signed(a)))),
        ("ld.global.s8 %d0, [%mine]; shr.u64 %d0, %d0, 32; cvt.u32.u64 %r0, %d0;", lambda a, b, c: -(a >> 7 & 1)),
        (
            "setp.lt.u32 %p0, %r1, %r2; setp.lt.xor.s32 %p1|%p2, %r1, %r3, !%p0; selp.u32 %r0, 5, 6, %p2;",
            lambda a, b, c: 5 if (signed(a) >= signed(c)) != (a >= b) else 6,
        ),
    ],
)
def test_integers(instruction, reference):
    values = operands()
    assert apply(instruction, values).tolist() == [reference(*row) % (1 << 32) for row in values.T.tolist()]


def same_floats(got, expected):
    got, expected = got.view(np.float32), np.asarray(expected, np.float32)
    return np.all((got.view(np.uint32) == expected.view(np.uint32)) | np.isnan(got) & np.isnan(expected))


def through(dtype, x):
    return torch.from_numpy(np.asarray(x)).to(dtype).float().numpy()


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, np.copysign(np.float32(0), x), x)


@pytest.mark.parametrize(
    ("instruction", "reference"),
    [
        ("add.f32 %r0, %r1, %r2;", np.add),
        ("div.rn.f32 %r0, %r1, %r2;", np.divide),
        ("mul.ftz.f32 %r0, %r1, %r2;", lambda a, b: flushed(flushed(a) * flushed(b))),
        ("add.sat.f32 %r0, %r1, 0.25;", lambda a, b: np.clip(np.nan_to_num(a + np.float32(0.25)), 0, 1)),
        (
            "mov.b64 %d0, {%r2, %r1}; mov.b64 %d1, {%r1, %r2}; sub.f32x2 %d0, %d0, %d1; mov.b64 {_, %r0}, %d0;",
            np.subtract,
        ),
        ("cvt.rni.f32.f32 %r0, %r1;", lambda a, b: np.rint(a)),
        ("cvt.rn.f32.s32 %r0, %r1;", lambda a, b: a.view(np.int32)),
        (
            "cvt.rzi.s16.f32 %h0, %r1; cvt.rn.f32.s16 %r0, %h0;",
            lambda a, b: np.trunc(np.nan_to_num(a).clip(-32768, 32767)) + 0,
        ),
        (
            "cvt.f64.f32 %d0, %r1; mul.f64 %d0, %d0, 0d3FB999999999999A; cvt.rn.f32.f64 %r0, %d0;",
            lambda a, b: a.astype(float) * 0.1,
        ),
        ("cvt.rn.f16.f32 %h0, %r1; cvt.f32.f16 %r0, %h0;", lambda a, b: through(torch.half, a)),
        ("cvt.rn.bf16x2.f32 %r0, %r1, %r2; shl.b32 %r0, %r0, 16;", lambda a, b: through(torch.bfloat16, b)),
        (
            "cvt.rn.bf16x2.f32 %r4, %r1, %r2; cvt.rn.bf16x2.f32 %r5, %r2, %r1; mul.bf16x2 %r0, %r4, %r5; shl.b32 %r0, %r0, 16;",
            lambda a, b: through(torch.bfloat16, through(torch.bfloat16, a) * through(torch.bfloat16, b)),
        ),
    ],
)
def test_floats(instruction, reference):
    values = operands()
    with np.errstate(all="ignore"):
        assert same_floats(apply(instruction, values), reference(*values[:2].view(np.float32)))


@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
def test_directed_rounding_of_fma(mode):
    values = operands()
    results = apply(f"fma.{mode}.f32 %r0, %r1, %r2, %r3;", values).view(np.float32)
    checked = 0
    for (a, b, c), result in zip(values.view(np.float32).T.tolist(), results, strict=True):
        if np.isfinite([a, b, c]).all() and abs(result) < 1e38:
            exact = Fraction(a) * Fraction(b) + Fraction(c)
            down = mode == "rm" or (mode == "rz" and exact > 0)
            low, high = (
                Fraction(float(x))
                for x in sorted([result, np.nextafter(result, np.float32(np.inf if down else -np.inf))])
            )
            assert low <= exact < high if down else low < exact <= high
            checked += 1
    assert checked > N // 2


@pytest.mark.parametrize(
    ("name", "exact", "limit"),
    [
        ("ex2", np.exp2, 2**-22),
        ("rcp", np.reciprocal, 2**-23),
        ("rsqrt", lambda x: x**-0.5, 2**-22.9),
        ("tanh", np.tanh, 2**-11),
    ],
)
def test_approximations_use_their_allowed_error_and_follow_the_seed(name, exact, limit):
    values = np.random.default_rng(0).uniform(0.1, 3, (3, N)).astype(np.float32)
    first, again, other = (
        apply(f"{name}.approx.f32 %r0, %r1;", values.view(np.uint32), value_seed=seed) for seed in (1, 1, 2)
    )
    error = np.abs(first.view(np.float32) / exact(values[0].astype(float)) - 1).max()
    assert 0.6 * limit < error <= limit
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("instruction", "reference"),
    [
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1;", lambda t: t - 3 if t >= 3 else t),
        ("shfl.sync.down.b32 %r0, %t, 3, 0x181f, -1;", lambda t: t + 3 if t % 8 < 5 else t),
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", lambda t: t ^ 5),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x101f, -1;", lambda t: t // 16 * 16 + 2),
        ("sub.u32 %r1, 31, %t; shfl.sync.idx.b32 %r0, %t, %r1, 31, -1;", lambda t: 31 - t),
        ("shfl.sync.down.b32 %r1|%p0, %t, 30, 31, -1; selp.u32 %r0, 1, 0, %p0;", lambda t: int(t < 2)),
        ("vote.sync.ballot.b32 %r0, !%first, -1;", lambda t: 0xFFFFFFFE),
        (
            "vote.sync.all.pred %p0, %first, -1; vote.sync.any.pred %p1, %first, -1; selp.u32 %r0, 1, 2, %p0; @%p1 add.u32 %r0, %r0, 4;",
            lambda t: 6,
        ),
        ("shr.u32 %r1, %t, 2; match.any.sync.b32 %r0, %r1, -1;", lambda t: 15 << t // 4 * 4),
        ("redux.sync.add.s32 %r0, %t, -1;", lambda t: 496),
        ("elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0;", lambda t: int(t == 0)),
        ("bar.red.popc.u32 %r0, 0, !%first;", lambda t: 31),
        (
            "mov.u32 %r0, 0; L: add.u32 %r0, %r0, 1; setp.le.u32 %p0, %r0, %t; @%p0 bra L; activemask.b32 %r1; popc.b32 %r1, %r1;"
            "mad.lo.u32 %r0, %r1, 100, %r0;",
            lambda t: 3201 + t,
        ),
    ],
)
def test_warp_instructions(instruction, reference):
    bench = run(f"{instruction} st.global.u32 [%mine], %r0;")
    assert bench.findings == [] and bench.a[:32].tolist() == [reference(t) for t in range(32)]


@pytest.mark.parametrize(
    ("instruction", "word"),
    [
        ("red.global.max.s32 [%a], %t;", 31),
        ("atom.global.inc.u32 %r0, [%a], 9;", 2),
        ("red.global.add.f32 [%a], 0.5;", 0x41800000),
        ("mov.b32 %r0, 0x3f804000; red.global.add.noftz.bf16x2 [%a], %r0;", 0x42004280),
        ("mov.u64 %d0, 0x100000003; atom.global.add.u64 %d1, [%a], %d0;", 96),
    ],
)
def test_atomics(instruction, word):
    bench = run(instruction)
    assert bench.findings == [] and bench.a[0] == word


@pytest.mark.parametrize(
    ("operands", "bits"),
    [
        ("0d7FF0000000000000, 0dFFF0000000000000", 0xFFF8000000000000),
        ("0d7FF8000000000005, 0d7FF0000000000003", 0x7FF8000000000005),
        ("0d3FF0000000000000, 0d7FF0000000000003", 0x7FF8000000000003),
    ],
    ids=["a new one", "the first of two", "a signalling one"],
)
def test_a_nan_in_f64_has_the_same_bits_on_every_host(operands, bits):
    first, second = operands.split(", ")
    bench = run(
        f"add.f64 %d0, {operands}; st.global.b64 [%a], %d0;"
        f"st.global.b64 [%a+8], {first}; red.global.add.f64 [%a+8], {second};",
        threads=1,
    )
    assert bench.a.view(np.uint64)[:2].tolist() == [bits, bits]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "{ .reg .v2 .u32 v; mov.u32 v.x, 1; mov.u32 v.y, 2; st.global.v2.u32 [%b], v; } ld.global.u32 %r0, [%b+4];",
            2,
        ),
        ("max.u16x2 %r0, %r1, %r2;", 0x0002FFFF),
        ("min.relu.s16x2 %r0, %r1, %r2;", 0x00010000),
        ("add.u16x2 %r0, %r1, %r2;", 0x00030002),
        ("mov.b32 %r3, 0xBFFFC000; cvt.rs.bf16x2.f32 %r0, 0f3F804000, 0fBF804000, %r3;", 0x3F80BF81),
        ("mov.b32 %r3, 0x180017FF; cvt.rs.f16x2.f32 %r0, 0f3F800800, 0f3F800800, %r3;", 0x3C013C00),
        ("mov.b32 %r3, 0x00001000; cvt.rs.satfinite.f16x2.f32 %r0, 0f7F000000, 0f33000000, %r3;", 0x7BFF0001),
        ("slct.ftz.b32.f32 %r0, 5, 6, 0f80000001;", 5),
        ("testp.subnormal.f32 %p0, %r1; selp.u32 %r0, 1, 0, %p0;", 1),
        # As an H100 gives them.
        ("ex2.approx.f32 %r0, 0f43000000;", 0x7F800000),
        ("cvt.rp.ftz.f16.f32 %h0, 0f00000001; cvt.u32.u16 %r0, %h0;", 1),
        ("setp.lt.f16x2 %p0|%p1, %r1, %r2; selp.u32 %r0, 1, 0, %p0; @%p1 add.u32 %r0, %r0, 2;", 2),
        ("rcp.approx.ftz.f64 %d0, 0d7FE0000000000000; mov.b64 {%r3, %r0}, %d0;", 0),
    ],
)
def test_single_values(body, expected):
    done = (
        Bench()
        .launch(f"mov.u32 %r1, 0x0001FFFF; mov.u32 %r2, 0x00020003; {body} st.global.u32 [%a], %r0;", threads=1)
        .run()
    )
    assert (done.findings, done.a[0]) == ([], expected)
