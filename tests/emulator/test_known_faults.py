"""Faults that production kernels have had. `<<safe||faulty>>` gives the two builds of each."""

import re

import pytest
from support.ptx import Bench, await_phase

from warpsmith.emulator.machine import Access

INIT = "@%first mbarrier.init.shared.b64 [%s], {};"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
EXPECT = "@%first mbarrier.arrive.expect_tx.shared.b64 _, [%s], {};"
REFILL = "@%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s+1024], [%b], 256, [%s];"
PEER = "xor.b32 %r1, %cta, 1; mapa.shared::cluster.u32 %r1, %s, %r1;"
ALLOCATE = "@%early tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+16], 32; bar.sync 0; ld.shared.u32 %r9, [%s+16];"
FREE = "bar.sync 0; @%early tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r9, 32;"
# A 64 x 8 x 16 product of the 128 bytes at %s + 1024 with themselves.
MMA = "add.u32 %r8, %s, 1024; shr.u32 %r8, %r8, 4; mov.b64 %d7, {%r8, 0x4000}; @%first tcgen05.mma.cta_group::1.kind::f16 [%r9], %d7, %d7, 0x4020490, 0;"
COMMIT = "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s];"
TILE = "st.shared.u32 [%smine+1024], 0;"
COUNTER = """
@!%first ret; mad.wide.u32 %d0, %cta, 4, %a; st.global.u32 [%d0], 1;
atom.{}.gpu.add.u32 %r0, [%b], 1; setp.eq.u32 %p0, %r0, 0; @%p0 ret;
ld.global.v2.u32 {{%r1, %r2}}, [%a];"""

ONE_LAUNCH = {
    "an input stage reused for partial sums": (
        """
st.shared.u32 [%smine], %t; bar.sync 0; xor.b32 %r1, %smine, 128;
ld.shared.u32 %r0, [%r1]; <<bar.sync 0;||>>
st.shared.u32 [%smine], %r0;""",
        {"threads": 64},
        ("race", 2, 3),
    ),
    "4 of 12 warps at a block barrier": (
        """
setp.lt.u32 %p0, %warp, 4; @%p0 bar.sync <<1, 128||0>>;
bar.sync 0;""",
        {"threads": 384},
        ("barrier_divergence", 2),
    ),
    "padded rows all write the reserved slot": (
        """
setp.ne.u32 %p0, %cta, 0; <<@%p0 ret;||>> selp.u32 %r0, 0, 128, %p0; mad.wide.u32 %d0, %r0, 1, %mine;
st.global.u32 [%d0], %cta;""",
        {"blocks": 4},
        ("race", 2, 2),
    ),
    "lanes exchange with no warp barrier": (
        """
st.shared.u32 [%smine], %t; <<bar.warp.sync -1;||>>
xor.b32 %r1, %smine, 4; ld.shared.u32 %r0, [%r1];""",
        {},
        ("race", 1, 2),
    ),
    "a split-K counter with no release": (COUNTER.format("<<acq_rel||acquire>>"), {"blocks": 2}, ("race", 1, 3)),
    "a split-K counter with no acquire": (COUNTER.format("<<acq_rel||release>>"), {"blocks": 2}, ("race", 1, 3)),
    "a grid waits on blocks that are not resident": (
        """
@!%first ret; red.release.gpu.add.u32 [%a], 1;
L: ld.acquire.gpu.u32 %r0, [%a]; setp.lt.u32 %p0, %r0, <<152||153>>; @%p0 bra L;""",
        {"blocks": 153, "shared": 200_000},
        ("deadlock", 2),
    ),
    "out of bounds": ("st.shared.u32 [%smine+<<3968||3972>>], 0;", {}, ("out_of_bounds", 1)),
    "misaligned": ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a+<<16||8>>];", {}, ("misaligned", 1)),
    "an unwritten value": (
        """
<<||@%first>> st.shared.u32 [%smine], 1; ld.shared.u32 %r0, [%smine];
st.global.u32 [%mine], %r0;""",
        {},
        ("uninitialized", 1, 2),
    ),
    "an mbarrier expects too many arrivals": (
        f"""
{INIT.format("<<64||96>>")} bar.sync 0; mbarrier.arrive.shared.b64 _, [%s];
{await_phase("%s", 0)}""",
        {"threads": 64},
        ("deadlock", 2),
    ),
    "an mbarrier expects too few arrivals": (
        f"""
{INIT.format("<<64||32>>")} bar.sync 0; st.shared.u32 [%smine+1024], 1;
mbarrier.arrive.shared.b64 _, [%s];
{await_phase("%s", 0)} xor.b32 %r1, %smine, 128; ld.shared.u32 %r0, [%r1+1024];""",
        {"threads": 64},
        ("race", 1, 3),
    ),
    "an mbarrier expects too many bytes": (
        f"""
{INIT.format(1)} bar.sync 0; {EXPECT.format("<<256||512>>")} {REFILL}
{await_phase("%s", 0)}""",
        {},
        ("deadlock", 2),
    ),
    "an mbarrier expects too few bytes": (
        f"""
{INIT.format(1)} bar.sync 0; {EXPECT.format("<<512||256>>")} {REFILL}
{REFILL.replace("1024", "1280")}
{await_phase("%s", 0)} ld.shared.u32 %r0, [%smine+1280];""",
        {},
        ("mbarrier", 2),
    ),
    "a wait on the wrong phase": (
        f"""
{INIT.format(1)} bar.sync 0; {EXPECT.format(256)} {REFILL} {await_phase("%s", 0)} bar.sync 0;
{EXPECT.format(256)} {REFILL}
{await_phase("%s", "<<1||0>>")}
ld.shared.u32 %r0, [%smine+1024];""",
        {"threads": 64},
        ("deadlock", 3),
    ),
    "an mbarrier used before its init": (
        f"""
{INIT.format(64)} <<bar.sync 0;||>>
mbarrier.arrive.shared.b64 _, [%s];""",
        {"threads": 64},
        ("mbarrier", 1, 2),
    ),
    "a peer's mbarrier used before its init is fenced": (
        f"""
{INIT.format(1)} <<fence.mbarrier_init.release.cluster;||>> barrier.cluster.arrive.relaxed; barrier.cluster.wait;
{PEER} @%first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r1]; {CLUSTER_SYNC}""",
        {"blocks": 2, "cluster": 2},
        ("mbarrier", 1, 2),
    ),
    "a block exits while its peer addresses it": (
        f"""
st.shared.u32 [%smine], 1; {CLUSTER_SYNC} {PEER}
ld.shared::cluster.u32 %r0, [%r1]; <<{CLUSTER_SYNC}||>>""",
        {"blocks": 2, "cluster": 2},
        ("cluster_lifetime", 2),
    ),
    "a CTA-scope arrive tells another block": (
        f"""
{INIT.format(1)} {CLUSTER_SYNC} {PEER}
@%first st.shared::cluster.u32 [%r1+64], 7; @%first mbarrier.arrive.release.<<cluster||cta>>.shared::cluster.b64 _, [%r1];
{await_phase("%s", 0, ".acquire.cluster")} ld.shared.u32 %r0, [%s+64]; {CLUSTER_SYNC}""",
        {"blocks": 2, "cluster": 2},
        ("race", 2, 3),
    ),
    "tensor cores read ordinary stores after only a barrier": (
        f"""
{INIT.format(1)} {ALLOCATE}
{TILE} <<fence.proxy.async.shared::cta;||>> bar.sync 0;
{MMA} {COMMIT} {await_phase("%s", 0)} {FREE}""",
        {},
        ("proxy", 2, 3),
    ),
    "a refill overtakes ordinary reads": (
        f"""
{INIT.format(1)} bar.sync 0; {EXPECT.format(256)} {REFILL} {await_phase("%s", 0)}
ld.shared.u32 %r0, [%smine+1024]; <<fence.proxy.async;||>> bar.sync 0;
{EXPECT.format(256)} {REFILL} {await_phase("%s", 1)}""",
        {"threads": 64},
        ("proxy", 2, 3),
    ),
    "cp.async's data used before its wait": (
        """
cp.async.ca.shared.global [%smine], [%mine], 4; cp.async.commit_group; cp.async.wait_group <<0||1>>;
ld.shared.u32 %r0, [%smine];""",
        {},
        ("race", 1, 2),
    ),
    "a bulk copy's data used before its wait": (
        f"""
{INIT.format(1)} bar.sync 0; {EXPECT.format(256)} {REFILL} <<{await_phase("%s", 0)}||>> bar.sync 0;
ld.shared.u32 %r0, [%smine+1024]; {await_phase("%s", 0)}""",
        {},
        ("race", 1, 2),
    ),
    "a bulk copy's source reused before its wait": (
        """
st.shared.u32 [%smine], 1; fence.proxy.async; bar.sync 0;
@%first cp.async.bulk.global.shared::cta.bulk_group [%a], [%s], 128; cp.async.bulk.commit_group; <<cp.async.bulk.wait_group.read 0;||>> bar.sync 0;
st.shared.u32 [%smine], 2; cp.async.bulk.wait_group 0;""",
        {},
        ("race", 2, 3),
    ),
    "a block exits under its own bulk store": (
        """
st.shared.u32 [%smine], 1; fence.proxy.async; bar.sync 0;
@%first cp.async.bulk.global.shared::cta.bulk_group [%a], [%s], 128; cp.async.bulk.commit_group; <<cp.async.bulk.wait_group.read 0;||>> ret;""",
        {},
        ("async_lifetime", 2, 2),
    ),
    "a stage released with a tcgen05.ld pending": (
        f"""
{INIT.format(1)} {ALLOCATE} {TILE} fence.proxy.async; bar.sync 0; {MMA} {COMMIT} {await_phase("%s", 0)}
shl.b32 %r1, %warp, 21; add.u32 %r1, %r1, %r9; tcgen05.ld.sync.aligned.16x256b.x1.b32 {{%r2, %r3, %r4, %r5}}, [%r1]; <<tcgen05.wait::ld.sync.aligned;||>> tcgen05.fence::before_thread_sync; bar.sync 0;
tcgen05.fence::after_thread_sync; {MMA} {COMMIT} {await_phase("%s", 1)}
tcgen05.wait::ld.sync.aligned; {FREE}""",
        {"threads": 128},
        ("race", 2, 3),
    ),
    "an accumulator read before its MMA's commit": (
        f"""
{INIT.format(1)} {ALLOCATE} {TILE} fence.proxy.async; bar.sync 0;
{MMA} {COMMIT} <<{await_phase("%s", 0)}||bar.sync 0;>>
tcgen05.ld.sync.aligned.16x64b.x1.b32 {{%r2}}, [%r9]; tcgen05.wait::ld.sync.aligned; {await_phase("%s", 0)} {FREE}""",
        {},
        ("race", 2, 3),
    ),
    "tensor memory is never freed": (f"{ALLOCATE} <<{FREE}||>> ret;", {}, ("tensor_memory", 1, 1)),
}


def build(text, faulty):
    return re.sub(r"<<(.*?)\|\|(.*?)>>", lambda match: match[1 + faulty], text)


def check(play, error):
    assert play(False).findings == []
    assert error in play(True).errors


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_in_one_launch(name):
    body, shape, error = ONE_LAUNCH[name]
    check(lambda faulty: Bench().launch(build(body, faulty), **shape).run(), error)


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_no_schedule_changes_the_verdict(name):
    body, shape, _ = ONE_LAUNCH[name]
    for seed in range(1, 6):
        safe, faulty = (Bench(schedule_seed=seed).launch(build(body, each), **shape).run() for each in (False, True))
        assert faulty.errors and not safe.findings


def test_a_write_to_an_input():
    body = "ld.global.u32 %r0, [%mine]; @%first st.global.u32 [<<%b||%a>>], %r0;"
    check(lambda faulty: Bench(access=Access.READ_ONLY).launch(build(body, faulty)).run(), ("read_only", 1))


@pytest.mark.parametrize(
    ("consumer", "error"),
    [
        ("<<griddepcontrol.wait;||>>\nld.global.u32 %r0, [%mine]; griddepcontrol.wait;", ("pdl_race", 1, 2)),
        ("<<||@!%early>> griddepcontrol.wait;\nld.global.u32 %r0, [%mine];", ("pdl_race", 1, 2)),
        ("griddepcontrol.wait;\nld.global<<||.nc>>.u32 %r0, [%mine];", ("pdl_race", 1, 2)),
    ],
    ids=["an early read", "one warp never waits", "a non-coherent load"],
)
def test_under_pdl(consumer, error):
    producer = "griddepcontrol.launch_dependents; st.global.u32 [%mine], 1;"
    check(
        lambda faulty: (
            Bench()
            .launch(producer, threads=64)
            .launch("mov.u32 %r0, 0;" + build(consumer, faulty), threads=64, pdl=True)
            .run()
        ),
        error,
    )


def test_gpu_scope_across_ranks():
    sender = "@!%first ret; st.global.u32 [%a], 1; st.release.<<sys||gpu>>.u32 [%b], 1;"
    receiver = "L: ld.acquire.sys.u32 %r0, [%b]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;\nld.global.u32 %r0, [%a];"
    check(lambda faulty: Bench(2).launch(build(sender, faulty)).launch(receiver, rank=1).run(), ("race", 1, 2))


POLL = "L: ld.volatile.global.u32 %r0, [%a+{}]; setp.eq.u32 %p0, %r0, 0x80000000; @%p0 bra L;"


@pytest.mark.parametrize("seed", range(4))
def test_a_clean_up_wipes_the_next_epoch(seed):
    """Each rank has three slots. It must re-arm the last epoch's, and not the one that its peer may be filling."""

    def play(faulty):
        bench = Bench(2, schedule_seed=seed)
        bench.a[:] = 0x80000000
        for rank in range(2):
            for epoch in range(5):
                theirs, mine, stale = (
                    16 * r + 4 * (e % 3)
                    for r, e in ((1 - rank, epoch), (rank, epoch), (rank, epoch + (1 if faulty else -1)))
                )
                body = f"st.relaxed.sys.u32 [%a+{theirs}], {epoch};\n{POLL.format(mine)}\nst.relaxed.sys.u32 [%a+{stale}], 0x80000000;"
                bench.launch(body, rank, threads=1)
        return bench.run()

    check(play, ("mailbox", 1, 3))


def test_a_subnormal_flushes_to_the_sentinel():
    sender = "mul.ftz.f32 %r0, 0f80000001, 0f3F800000; <<setp.eq.u32 %p0, %r0, 0x80000000; @%p0 mov.u32 %r0, 0;||>> st.relaxed.sys.u32 [%a], %r0;"

    def play(faulty):
        bench = Bench(2)
        bench.a[0] = 0x80000000
        return bench.launch(build(sender, faulty), threads=1).launch(POLL.format(0), rank=1).run()

    check(play, ("deadlock", 1))


def test_relaxed_polling_before_a_multimem_load_is_only_advisory():
    body = """
st.global.u32 [%a+{}], 5; multimem.red.release.sys.global.add.u32 [%b+4], 1;
L: ld.<<acquire||relaxed>>.sys.u32 %r0, [%a+{}]; setp.lt.u32 %p0, %r0, 2; @%p0 bra L;
multimem.ld_reduce.relaxed.sys.global.add.u32 %r1, [%b]; st.global.u32 [%a+{}], %r1;"""
    for relaxed in (False, True):
        bench = Bench(2).multicast(16)
        for rank in range(2):
            bench.launch(build(body, relaxed).format(64 * rank, 64 * rank + 4, 64 * rank + 8), rank, threads=1)
        found = [(f.kind, f.severity, [line for _, line in f.locations]) for f in bench.run().findings]
        assert found == [("race", "advisory", [1, 3])] * relaxed and bench.a[[2, 18]].tolist() == [10, 10]
