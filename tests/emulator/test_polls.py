"""A loop that only polls sleeps until its own bytes change. It must never sleep through that, or where it would go on."""

import pytest
from support.ptx import Bench, bundle

from warpsmith.emulator import _core
from warpsmith.emulator.launches import load_program

LOAD = "ld.relaxed.sys.global"


def sleeps(body):
    built = bundle(body)
    return any(each.flags & _core.WATCHED for each in load_program(built.ptx, "kernel0", built.cubin).operations)


def after_noise(store):
    """Other changes of memory come first, each of which the poll sees, since it takes turns with this."""
    return f"""
mov.u32 %r0, 0; N: add.u32 %r0, %r0, 1; @%first st.relaxed.sys.global.u32 [%b+64], %r0;
setp.lt.u32 %p0, %r0, 40000; @%p0 bra N;
{store}
"""


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("word", [0, 31, 32, 63])
def test_a_poll_wakes_for_any_word_that_it_reads(word, threads, seed):
    poll = f"""
P: {LOAD}.u32 %r0, [%mine]; {LOAD}.u32 %r1, [%mine+128]; or.b32 %r2, %r0, %r1; setp.eq.u32 %p0, %r2, 0; @%p0 bra P;
st.global.u32 [%mine+1024], %r2; st.relaxed.sys.global.u32 [%b], 1;
"""
    rest = f"Q: {LOAD}.u32 %r1, [%b]; setp.eq.u32 %p0, %r1, 0; @%p0 bra Q; st.relaxed.sys.global.u32 [%mine], 7;"
    writer = after_noise(f"@%first st.relaxed.sys.global.u32 [%a+{4 * word}], 7; {rest}")
    bench = Bench(2, schedule_seed=seed, threads=threads).launch(poll).launch(writer, rank=1).run()
    assert sleeps(poll) and bench.errors == set()
    assert list(bench.a[256:288]) == [7] * 32


def test_a_poll_that_nobody_answers_is_a_deadlock_at_its_load():
    poll = f"P: {LOAD}.u32 %r0, [%mine];\nsetp.eq.u32 %p0, %r0, 0; @%p0 bra P;"
    assert Bench(2).launch(poll).launch(after_noise(""), rank=1).run().errors == {("deadlock", 1)}


def test_a_weak_write_races_with_a_poll_that_sleeps():
    poll = f"P: {LOAD}.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; @%p0 bra P;"
    writer = after_noise("@%first st.global.u32 [%a], 0; @%first st.relaxed.sys.global.u32 [%a], 1;")
    assert Bench(2).launch(poll).launch(writer, rank=1).run().errors == {("race", 1, 3)}


@pytest.mark.parametrize(
    "loop",
    [
        f"{LOAD}.u32 %r0, [%a]; add.u32 %r1, %r1, 1; add.u32 %r0, %r0, %r1; setp.lt.u32 %p0, %r0, 50;",
        f"{LOAD}.u32 %r0, [%d0]; add.u64 %d0, %d0, 4; setp.eq.u32 %p0, %r0, 0;",
        f"{LOAD}.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; st.relaxed.sys.global.u32 [%a], 1;",
        f"{LOAD}.u32 %r0, [%a]; mov.u32 %r1, %clock; add.u32 %r0, %r0, %r1; setp.lt.u32 %p0, %r0, 500;",
    ],
    ids=["counts", "walks", "writes", "reads the clock"],
)
def test_a_loop_that_can_end_by_itself_does_not_sleep(loop):
    body = f"mov.u32 %r1, 0; mov.u64 %d0, %a; P: {loop} @%p0 bra P; st.global.u32 [%b], 1;"
    bench = Bench()
    bench.a[40] = 1
    assert bench.launch(body, threads=1).run().errors == set()
    assert bench.b[0] == 1 and not sleeps(body)


def test_two_halves_of_a_warp_may_each_sleep_in_a_loop_of_its_own():
    poll = f"""
setp.lt.u32 %p1, %t, 16; @%p1 bra Q;
P: {LOAD}.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; @%p0 bra P; st.relaxed.sys.global.u32 [%a+4], 2; bra E;
Q: {LOAD}.u32 %r0, [%a+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra Q;
E: st.global.u32 [%mine+1024], %r0;
"""
    bench = Bench(2).launch(poll).launch(after_noise("@%first st.relaxed.sys.global.u32 [%a], 1;"), rank=1).run()
    assert bench.errors == set() and list(bench.a[256:288]) == [2] * 16 + [1] * 16
