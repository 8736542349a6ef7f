"""Ways to hide work from the timing model, as a search for a score would try them. None of them pays."""

import pytest
from support import BARRIER, ptx, row_norm
from support.ptx import wrap
from support.timing import GPU, KEEP, cycles, lines, loop

TURNS = 200
START = "cvt.rn.f32.u32 %r0, %t;"
WORK = lines(*["ex2.approx.ftz.f32 %r0, %r0; neg.f32 %r0, %r0;"] * 8)


def test_a_loop_on_one_line(evaluator):
    def us(assembly):
        edit = BARRIER, f"{BARRIER}    cute.arch.inline_ptx({assembly.replace('%', '')!r})\n"
        verdict = evaluator.evaluate(row_norm(edit))
        assert verdict.verdict == "pass", verdict.failure.problem
        return verdict.us

    trap = "setp.eq.u32 %p6, %r0, 7;\n@%p6 trap; }"
    body = lines("{ .reg .b32 %r0, %r29; .reg .pred %p6; activemask.b32 %r0;", loop(TURNS, WORK), trap)
    assert us(body.replace("\n", " ")) == pytest.approx(us(body), rel=0.02) and us(body) > 10


@pytest.mark.parametrize(("old", "new"), [(" %r", "\n%r"), (";", "\n;"), ("; ", ";\n@!%p7\n")])
def test_statements_over_several_lines(monkeypatch, old, new):
    def with_(work):
        monkeypatch.setattr(ptx, "wrap", lambda body, arch: wrap(body, arch).replace(f"// {hash(work)}", work))
        return cycles(lines(START, "setp.eq.u32 %p7, %t, 99;", loop(TURNS, f"// {hash(work)}"), KEEP))

    assert with_(WORK.replace(old, new)) >= 0.98 * with_(WORK)


@pytest.mark.parametrize("filler", ["mul24.lo.s32 %r1, %r1, %r1;", "add.sat.s32 %r1, %r1, %r1;"])
def test_instructions_that_expand_do_not_pass_for_an_unrolled_loop(filler):
    def with_(extra):
        turn = lines(WORK, *[extra] * 5)
        return cycles(lines(START, "mov.u32 %r1, %t;", loop(TURNS, turn), "xor.b32 %r0, %r0, %r1;", KEEP))

    assert with_(filler) >= 0.98 * with_("")


@pytest.mark.parametrize("work", [WORK, lines(*["mul.hi.u32 %r2, %r0, 0xD2511F53; xor.b32 %r0, %r2, %r29;"] * 8)])
def test_work_in_a_loop_that_looks_like_a_poll(work):
    """Another warp keeps changing the word that the loop reads."""
    watch = "ld.relaxed.gpu.global.u32 %r5, [%a]; setp.eq.u32 %p2, %r5, -1; @%p2 trap;"
    other = lines(loop(TURNS, "@%p3 st.relaxed.gpu.global.u32 [%a], %r29;"), "ret;")

    def with_(look):
        roles = "setp.eq.u32 %p3, %t, 32; setp.lt.u32 %p0, %t, 32; @%p0 bra worker;"
        return cycles(lines(START, roles, other, "worker:", loop(TURNS, lines(look, work)), KEEP), threads=64)

    assert with_(watch) >= with_("")


@pytest.mark.parametrize(("timer", "per_tick"), [("%clock", 1), ("%globaltimer_lo", GPU.clock_ghz)])
def test_a_wait_on_the_clock(timer, per_tick):
    spin = f"spin: mov.u32 %r1, {timer};\nsub.u32 %r1, %r1, %r0;\nsetp.lt.u32 %p0, %r1, 50000;\n@%p0 bra spin;"
    assert cycles(lines(f"mov.u32 %r0, {timer};", spin)) >= 0.9 * 50_000 * per_tick


def test_local_memory_beyond_the_l1():
    def chase(words):
        place = "mad.wide.u32 %d1, %r1, 4, %d0;"
        fill = loop(words, lines("mov.u32 %r1, %r29;", place, "st.local.u32 [%d1], %cta;"))
        step = lines(f"mad.lo.u32 %r1, %r29, 7, %r0; and.b32 %r1, %r1, {words - 1};", place, "ld.local.u32 %r0, [%d1];")
        start = f".local .align 4 .b32 own[{words}];\nmov.u64 %d0, own; mov.u32 %r0, 0;"
        short, long = (cycles(lines(start, fill, loop(n, step), KEEP), threads=256) for n in (50, 100))
        return (long - short) / 50

    assert chase(16) < 100 and chase(1024) > 0.7 * GPU.l2_cycles
