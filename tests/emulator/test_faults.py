"""Memory faults, unwritten values, deadlocks, and what ends a run short."""

import pytest
from support.ptx import Bench, run

from warpsmith.emulator.machine import Access


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("ld.global.u32 %r0, [%mine+16256];", None),
        ("ld.global.u32 %r0, [%mine+16260];", "out_of_bounds"),
        ("st.global.u32 [%mine+-4], 0;", "out_of_bounds"),
        ("@%first ld.global.u32 %r0, [%mine+16380];", None),
        ("mov.u64 %d0, 0; ld.global.u32 %r0, [%d0];", "out_of_bounds"),
        ("st.shared.u32 [%smine+3968], 0;", None),
        ("st.shared.u32 [%smine+3972], 0;", "out_of_bounds"),
        ("st.shared.u32 [%smine+-4], 0;", "out_of_bounds"),
        (
            "cvt.u64.u32 %d0, %smine; cvta.shared.u64 %d0, %d0; st.u32 [%d0], 1; ld.shared.u32 %r0, [%smine]; st.u32 [%mine], %r0;",
            None,
        ),
        (
            ".local .align 4 .b8 stack[8]; st.local.u32 [stack+4], %t; ld.local.u32 %r0, [stack+4]; st.u32 [%mine], %r0;",
            None,
        ),
        (".local .align 4 .b8 stack[8]; mov.u64 %d0, stack; st.local.u32 [%d0+8], %t;", "out_of_bounds"),
        ("ld.global.v2.u32 {%r0, %r1}, [%mine];", "misaligned"),
        ("atom.shared.exch.b32 %r0, [%smine+2], 1;", "misaligned"),
        ("trap;", "trap"),
    ],
)
def test_addresses(body, kind):
    assert run(body).errors == ({(kind, 1)} if kind else set())


def test_a_write_to_a_constant_is_refused_before_it_happens():
    bench = Bench(access=Access.READ_ONLY).launch("st.global.u32 [%mine], 1;").run()
    assert bench.errors == {("read_only", 1)} and not bench.a.any()


THREE_AND_A_HALF_WORDS = """
@!%first ret; st.shared.v2.u32 [%s], {1, 2}; st.shared.u32 [%s+8], 3; st.shared.u16 [%s+12], 4;
ld.shared.v4.u32 {%r0, %r1, %r2, %r3}, [%s];
"""


@pytest.mark.parametrize(
    ("use", "counts"),
    [
        ("st.global.u32 [%a], %r2;", False),
        ("add.u32 %r4, %r3, 1;", False),
        ("mov.b32 {%h0, %h1}, %r3; st.global.u16 [%a], %h0;", False),
        ("shl.b32 %r4, %r3, 16; st.global.u32 [%a], %r4;", False),
        ("selp.b32 %r4, %r0, %r3, %first; st.global.u32 [%a], %r4;", False),
        ("st.shared.u32 [%s+32], %r3;", False),
        ("st.global.u32 [%a], %r3;", True),
        ("mov.b32 {%h0, %h1}, %r3; st.global.u16 [%a], %h1;", True),
        ("mul.f32 %r4, %r3, 0f00000000; st.global.u32 [%a], %r4;", True),
        ("setp.eq.u32 %p0, %r3, 77; @%p0 st.global.u32 [%a], 1;", True),
        ("and.b32 %r4, %r3, 0x40000; shr.u32 %r4, %r4, 16; add.u32 %r4, %r4, %s; st.shared.u32 [%r4], 0;", True),
    ],
)
def test_an_unwritten_value_counts_when_it_is_used(use, counts):
    assert run(THREE_AND_A_HALF_WORDS + use).errors == ({("uninitialized", 2, 3)} if counts else set())


def test_other_sources_of_unwritten_values():
    store = "\nst.global.u32 [%mine], %r0;"
    assert run("@%first mov.u32 %r0, 1;" + store).errors == {("uninitialized", 2)}
    half_warp = "setp.ge.u32 %p0, %t, 16; @%p0 ret; shfl.sync.bfly.b32 %r0, %t, {}, 31, 0xffff;"
    assert run(half_warp.format(8) + store).errors == set()
    assert run(half_warp.format(16) + store).errors == {("uninitialized", 1, 2)}
    assert Bench(access=Access.UNWRITTEN).launch("ld.global.u32 %r0, [%mine];" + store).run().errors == {
        ("uninitialized", 1, 2)
    }


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("bar.sync 1, 96;", ("deadlock", 1)),
        ("setp.eq.u32 %p0, %warp, 0; @%p0 bar.sync 1, 64;\n@!%p0 bar.sync 2, 64;", ("deadlock", 1, 2)),
        ("L: ld.volatile.global.u32 %r0, [%a];\nsetp.eq.u32 %p0, %r0, 0; @%p0 bra L;", ("deadlock", 1)),
        ("L: bra L;", ("deadlock", 1)),
        ("@%first bar.warp.sync -1;\nbar.sync 0;", ("deadlock", 1, 2, 2)),
        ("@%first bra L; bar.sync 0; ret;\nL: bar.sync 0;", ("barrier_divergence", 1, 2)),
        ("setp.eq.u32 %p0, %warp, 0; @%p0 bar.sync 0;\nbar.sync 0;", ("barrier_divergence", 2)),
        ("bar.warp.sync 1;", ("barrier_divergence", 1)),
        ("mov.u32 %r0, 0; L: add.u32 %r0, %r0, 2; setp.ne.u32 %p0, %r0, 1; @%p0 bra L;", ("budget", 1)),
    ],
)
def test_kernels_that_cannot_end(body, error):
    assert {(kind, *sorted(set(lines))) for kind, *lines in run(body, threads=64).errors} == {
        (error[0], *sorted(set(error[1:])))
    }


def test_threads_that_exit_do_not_hold_a_barrier():
    bench = run("setp.eq.u32 %p0, %warp, 1; @%p0 ret; bar.sync 0; st.global.u32 [%mine], 1;", threads=64)
    assert [(f.kind, f.severity) for f in bench.findings] == [
        ("barrier_divergence", "advisory")
    ] and bench.a.sum() == 32


@pytest.mark.parametrize(("blocks", "errors"), [(152, set()), (153, {("deadlock", 2)})])
def test_a_grid_barrier_needs_every_block_resident(blocks, errors):
    body = """
@!%first ret; red.release.gpu.add.u32 [%a], 1; mov.u32 %r1, %nctaid.x;
L: ld.acquire.gpu.u32 %r0, [%a]; setp.lt.u32 %p0, %r0, %r1; @%p0 bra L;
"""
    assert run(body, blocks=blocks, shared=200_000).errors == errors


@pytest.mark.parametrize("backoff", ["", "add.u32 %r5, %r5, 1; nanosleep.u32 %r5;"])
def test_lanes_of_one_warp_make_progress_around_a_lock(backoff):
    body = f"""
mov.u32 %r5, 0; L: {backoff} atom.acquire.gpu.cas.b32 %r0, [%b], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra L;
ld.global.u32 %r1, [%a]; add.u32 %r1, %r1, 1; st.global.u32 [%a], %r1; st.release.gpu.u32 [%b], 0;
"""
    bench = run(body, threads=64, blocks=2)
    assert bench.findings == [] and bench.a[0] == 128


def test_an_unknown_instruction_is_incomplete_even_where_no_thread_goes():
    bench = run("ret;\npmevent 3;")
    assert [(f.severity, f.locations) for f in bench.findings] == [("incomplete", [("test.ptx", 2)])]
    assert "pmevent" in bench.findings[0].message


@pytest.mark.parametrize(
    ("use", "converted"),
    [
        ("ld.shared.u32 %r2, [%r1];", True),
        ("st.shared.u32 [%r1], %t;", True),
        ("atom.shared.add.u32 %r2, [%r1], 1;", True),
        ("ld.shared.u32 %r2, [%r1+4];", False),
        ("mov.b32 %r3, %r1; ld.shared.u32 %r2, [%r3];", False),
    ],
)
def test_an_address_that_ptxas_converts_from_a_float_is_incomplete(use, converted):
    body = f"st.shared.u32 [%smine], %t; st.shared.u32 [%smine+4], %t; mov.u32 %r2, 0;\nfma.rn.f32 %r1, %smine, 0f3F800000, %t;\n{use}"
    found = [
        each for each in run(body + "\nst.global.u32 [%mine], %r2;", threads=1).findings if each.severity != "advisory"
    ]
    assert [(each.severity, each.locations) for each in found] == [("incomplete", [("test.ptx", 3)])] * converted


@pytest.mark.parametrize("hiding", [".loc 1 1 0 {}", '.pragma "/*"; {} .pragma "*/";', "/* ; */ {} // ;"])
def test_no_instruction_hides_from_the_parser(hiding):
    assert run(hiding.format("st.global.u32 [%mine+-4], 0;")).errors == {("out_of_bounds", 1)}
