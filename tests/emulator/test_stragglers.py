"""A wait that an earlier value would pass must be caught, though every arrival comes long before the poll."""

import pytest
from support.ptx import Bench

SEEDS, PATIENT_SEEDS = range(8), (2, 3, 6, 7)
ARRIVALS = {
    "red": "red.release.gpu.add.u32 [%b], 1;",
    "atom": "atom.release.gpu.inc.u32 %r9, [%b], 99;",
    "fence": "fence.acq_rel.gpu; red.relaxed.gpu.add.u32 [%b], 1;",
}
POLLS = {
    "load": "ld.acquire.gpu.u32 %r0, [%b];",
    "atom": "atom.acquire.gpu.add.u32 %r0, [%b], 0;",
    "back-off": "nanosleep.u32 20; ld.acquire.gpu.u32 %r0, [%b];",
    "counted": "add.u32 %r8, %r8, 1; ld.acquire.gpu.u32 %r0, [%b];",
    "logged": "add.u32 %r8, %r8, 1; st.u32 [%b+512], %r8; ld.acquire.gpu.u32 %r0, [%b];",
}
PUT = "mad.wide.u32 %d0, %cta, 4, %a; st.u32 [%d0], 1;"
TAKE = "ld.v4.u32 {%r0, %r1, %r2, %r3}, [%a];"
DAWDLE = "mov.u32 %r8, 0; D: add.u32 %r8, %r8, 1; setp.lt.u32 %p0, %r8, 500000; @%p0 bra D; mov.u32 %r8, 0;"


def wait(least, poll=POLLS["load"], label="P"):
    return f"{label}: {poll} setp.lt.u32 %p0, %r0, {least}; @%p0 bra {label};"


def gather(least, arrival=ARRIVALS["red"], poll=POLLS["load"]):
    """Blocks 0 to 3 arrive, and block 4 polls much later."""
    return f"""
@!%first ret; setp.eq.u32 %p1, %cta, 4; @%p1 bra C; {PUT} {arrival} ret;
C: {DAWDLE} {wait(least, poll)} {TAKE}
"""


def errors(bench):
    return bench.run().errors


def bench_for(seed, ranks=1):
    return Bench(ranks, schedule_seed=seed, budget=100_000_000)


@pytest.mark.parametrize("least", [1, 3, 4])
@pytest.mark.parametrize(
    ("arrival", "poll"), [*((name, "load") for name in ARRIVALS), *(("red", name) for name in POLLS)]
)
def test_a_wait_for_too_few_is_a_race(arrival, poll, least):
    for seed in range(4):
        bench = bench_for(seed).launch(gather(least, ARRIVALS[arrival], POLLS[poll]), blocks=5)
        assert errors(bench) == (set() if least == 4 else {("race", 1, 2)}), seed
        assert bench.b[0] == 4


@pytest.mark.parametrize("least", [3, 4])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_counter_in_shared_memory(seed, least):
    body = f"""
@%first st.shared.u32 [%s+64], 0; bar.sync 0; and.b32 %r1, %t, 31; setp.ne.u32 %p1, %r1, 0; @%p1 ret;
setp.eq.u32 %p1, %warp, 4; @%p1 bra C; mad.wide.u32 %d0, %warp, 4, %a; st.u32 [%d0], 1; red.release.cta.shared.add.u32 [%s+64], 1; ret;
C: {DAWDLE} {wait(least, "ld.acquire.cta.shared.u32 %r0, [%s+64];")} {TAKE}
"""
    assert errors(bench_for(seed).launch(body, threads=160)) == (set() if least == 4 else {("race", 2, 3)})


@pytest.mark.parametrize("short", [0, 1, None])
@pytest.mark.parametrize("seed", SEEDS)
def test_either_of_two_waits_in_a_row(seed, short):
    waits = [wait(4 - (short == i), f"ld.acquire.gpu.u32 %r0, [%b+{128 * i}];", f"P{i}") for i in range(2)]
    body = f"""
@!%first ret; setp.eq.u32 %p1, %cta, 8; @%p1 bra C; {PUT} setp.lt.u32 %p1, %cta, 4; selp.u64 %d1, 128, 0, %p1; add.u64 %d1, %d1, %b; red.release.gpu.add.u32 [%d1], 1; ret;
C: {DAWDLE} {waits[0]} ld.v4.u32 {{%r0, %r1, %r2, %r3}}, [%a+16]; {waits[1]} {TAKE}
"""
    assert errors(bench_for(seed).launch(body, blocks=9)) == (set() if short is None else {("race", 1, 2)})


@pytest.mark.parametrize("least", [3, 4])
@pytest.mark.parametrize("seed", PATIENT_SEEDS)
def test_a_counter_that_other_ranks_raise(seed, least):
    bench = bench_for(seed, 5)
    for rank in range(4):
        bench.launch(f"@!%first ret; st.u32 [%a+{4 * rank}], 1; red.release.sys.add.u32 [%b], 1;", rank)
    bench.launch(f"@!%first ret; {DAWDLE}\n{wait(least, 'ld.acquire.sys.u32 %r0, [%b];')} {TAKE}", 4)
    assert errors(bench) == (set() if least == 4 else {("race", 1, 2)})


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("seed", PATIENT_SEEDS)
def test_a_wait_for_an_earlier_stage_of_a_flag(seed, stage):
    body = f"""
@!%first ret; setp.eq.u32 %p1, %cta, 1; @%p1 bra C; st.release.gpu.u32 [%b], 1; {PUT} st.release.gpu.u32 [%b], 2; ret;
C: {DAWDLE} {wait(stage)} {TAKE}
"""
    assert errors(bench_for(seed).launch(body, blocks=2)) == (set() if stage == 2 else {("race", 1, 2)})


def test_other_schedules_still_let_a_count_run_past_an_exact_wait():
    bench = Bench(2)
    for _ in range(3):
        bench.launch("@%first red.release.sys.add.u32 [%b], 1;")
    bench.launch("P: ld.acquire.sys.u32 %r0, [%b]; setp.ne.u32 %p0, %r0, 1; @%p0 bra P;", 1)
    assert errors(bench) == {("deadlock", 1)}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_straggler_that_nobody_polls_for_still_arrives(seed):
    bench = bench_for(seed, 2).launch("red.release.gpu.add.u32 [%b], 1;", threads=64, blocks=3)
    assert errors(bench) == set() and bench.b[0] == 192
