"""Idioms that the memory model does not bless, each beside the nearest kernel that is really wrong."""

import pytest
from support.ptx import Bench, await_phase
from test_known_faults import ALLOCATE, CLUSTER_SYNC, COMMIT, EXPECT, FREE, INIT, MMA, PEER, REFILL, TILE, build

ISSUED = f"{INIT.format(1)} {ALLOCATE} {TILE} fence.proxy.async; bar.sync 0; {MMA} {COMMIT}"
PRODUCT = f"{ISSUED} {await_phase('%s', 0)}"
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
LOAD = (
    "shl.b32 %r1, %warp, 21; add.u32 %r1, %r1, %r9; tcgen05.ld.sync.aligned.16x256b.x1.b32 {%r2, %r3, %r4, %r5}, [%r1];"
)
AGAIN = f"bar.sync 0; {MMA} {COMMIT} {await_phase('%s', 1)}"
SUM, STORE = "add.f32 %r6, %r2, %r3;", "st.global.u32 [%mine], %r6;"
ROW = "mov.u64 %d1, %b; fence.proxy.tensormap::generic.acquire.gpu [%d1], 128; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%d1, {0, 0}], [%s+1024];"
AWAIT_STORES = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
MULTICAST = "mov.b16 %h0, 3; mad.lo.u32 %r4, %cta, 128, %s; @%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%r4+1024], [%a], 128, [%s], %h0;"
RELEASE = COMMIT.replace(".b64 [%s]", ".multicast::cluster.b64 [%s+8], %h0")

# The body, its launch, the advisories of the idiom, and an error of the fault.
IDIOMS = {
    "a whole warp stores one tile": (
        f"{TILE} fence.proxy.async; bar.sync 0; <<@!%early ret;||mad.lo.u32 %s, %warp, 128, %s;>>\n{ROW} {AWAIT_STORES}",
        {"threads": 64},
        set(),
        ("race", 2, 2),
    ),
    "a multicast refill after a multicast commit": (
        f"""{INIT.format(1)} @%first mbarrier.init.shared.b64 [%s+8], <<2||1>>; {CLUSTER_SYNC} @!%first bra E; {EXPECT.format(256)} {MULTICAST} {await_phase("%s", 0)} <<||setp.eq.u32 %p0, %cta, 0; @%p0 mov.b16 %h0, 1; @!%p0 mov.b16 %h0, 2;>> {RELEASE}
{await_phase("%s+8", 0)} {EXPECT.format(256)} {MULTICAST} {await_phase("%s", 1)} E: {CLUSTER_SYNC}""",
        {"blocks": 2, "cluster": 2},
        set(),
        ("mbarrier", 2),
    ),
    "a tcgen05.ld whose value is stored": (
        f"{PRODUCT} {LOAD} {SUM} <<{STORE}||>>\n{AGAIN} <<||{STORE}>> tcgen05.wait::ld.sync.aligned; {FREE}",
        {"threads": 128},
        {("race", 1, 2)},
        ("race", 1, 2),
    ),
    "a tcgen05.ld whose value only some rows store": (
        f"{PRODUCT} {LOAD} @!%early bra S; {SUM} {STORE} S:\n{AGAIN} <<||{STORE.replace('%r6', '%r4')}>> {FREE}",
        {"threads": 128},
        {("race", 1, 2)},
        ("race", 1, 2),
    ),
    "tensor memory freed after its values are stored": (
        f"{PRODUCT} {LOAD} <<{SUM} {STORE}||>>\n{FREE} <<||{SUM} {STORE}>>",
        {"threads": 128},
        {("race", 1, 2)},
        ("race", 1, 2),
    ),
    "one lane frees a stage for its converged warp": (
        f"""{INIT.format(1)} @%first mbarrier.init.shared.b64 [%s+8], 1; {TILE} fence.proxy.async; bar.sync 0; @%early bra P; setp.eq.u32 %p0, %t, 32; <<||@%p0 bra A;>> ld.shared.u32 %r0, [%smine+896]; fence.proxy.async; A: @%p0 mbarrier.arrive.shared.b64 _, [%s+8]; ret;
P: {await_phase("%s+8", 0)} {EXPECT.format(256)} {REFILL} {await_phase("%s", 0)}""",
        {"threads": 64},
        {("race", 1, 2)},
        ("race", 1, 2),
    ),
    "a fenced mbarrier that a peer learns of by a default arrival": (
        f"""{INIT.format(1)} {CLUSTER_SYNC} @%first mbarrier.init.shared.b64 [%s+8], 1; <<fence.mbarrier_init.release.cluster;||>> {PEER} @%first mbarrier.arrive.shared::cluster.b64 _, [%r1]; {await_phase("%s", 0)}
@%first mbarrier.arrive.shared::cluster.b64 _, [%r1+8]; {CLUSTER_SYNC}""",
        {"blocks": 2, "cluster": 2},
        {("mbarrier", 1, 2)},
        ("mbarrier", 1, 2),
    ),
    "a refill after a wait of any scope, but not a relaxed one": (
        f"""{INIT.format(1)} bar.sync 0; {EXPECT.format(256)} {REFILL} {await_phase("%s", 0, "<<||.relaxed.cta>>")}
{EXPECT.format(256)} {REFILL} {await_phase("%s", 1)}""",
        {},
        set(),
        ("race", 1, 2),
    ),
    "a relaxed wait for an MMA, as in the manual": (
        f"""{ISSUED}
{await_phase("%s", 0, ".relaxed.cluster")} <<tcgen05.fence::after_thread_sync;||>> {LOAD} tcgen05.wait::ld.sync.aligned; {FREE}""",
        {"threads": 128},
        set(),
        ("race", 1, 2),
    ),
    "an MMA's completion passed on by relaxed arrivals, as in the manual": (
        f"""@%first mbarrier.init.shared.b64 [%s+8], 1; {ISSUED} @!%early bra W; <<{await_phase("%s", 0, ".relaxed.cluster")}||>> {AFTER} {BEFORE} @%first mbarrier.arrive.relaxed.cluster.shared.b64 _, [%s+8];
W: {await_phase("%s+8", 0, ".relaxed.cluster")} {AFTER} {LOAD} tcgen05.wait::ld.sync.aligned; {await_phase("%s", 0)} {FREE}""",
        {"threads": 128},
        set(),
        ("race", 1, 2),
    ),
    "an accumulator released by relaxed arrivals, as in the manual": (
        f"""@%first mbarrier.init.shared.b64 [%s+8], 128; {PRODUCT} {LOAD} <<tcgen05.wait::ld.sync.aligned;||>> {BEFORE} mbarrier.arrive.relaxed.cluster.shared.b64 _, [%s+8];
{await_phase("%s+8", 0, ".relaxed.cluster")} {AFTER} {MMA} {COMMIT} {await_phase("%s", 1)} tcgen05.wait::ld.sync.aligned; {FREE}""",
        {"threads": 128},
        set(),
        ("race", 1, 2),
    ),
    "a tcgen05.ld that ptxas waits for, since a branch needs its value": (
        f"""{PRODUCT} {LOAD} <<setp.eq.u32 %p0, %r2, 77; @%p0 trap;||{SUM}>>
{AGAIN} <<{SUM}||>> {STORE} {FREE}""",
        {"threads": 128},
        {("race", 1, 2)},
        ("race", 1, 2),
    ),
    "every warp names the first quarter of tensor memory": (
        f"{PRODUCT}\n{LOAD.replace('%warp', '<<0||1>>')} tcgen05.wait::ld.sync.aligned; {FREE}",
        {"threads": 128},
        {("out_of_bounds", 2)},
        ("out_of_bounds", 2),
    ),
    "each warp elects a lane to store the same tile": (
        f"""{TILE} fence.proxy.async; bar.sync 0; elect.sync _|%p0, -1; @!%p0 ret; <<||mad.lo.u32 %s, %warp, 128, %s;>>
{ROW} {AWAIT_STORES}""",
        {"threads": 64},
        {("race", 2, 2)},
        ("race", 2, 2),
    ),
    "each warp elects a lane to initialise the same mbarrier": (
        f"""elect.sync _|%p0, -1; @%p0 mbarrier.init.shared.b64 [%s], 1; <<bar.sync 0;||@%early ret; bar.warp.sync -1;>>
setp.eq.u32 %p1, %t, 32; @%p1 mbarrier.arrive.shared.b64 _, [%s]; {await_phase("%s", 0)}""",
        {"threads": 64},
        {("race", 1, 1)},
        ("mbarrier", 1, 2),
    ),
    "a warp primes its own barrier": (
        "bar.arrive 1, 64; <<bar.sync||bar.arrive>> 1, 64;",
        {},
        {("barrier_divergence", 1, 1)},
        ("barrier_divergence", 1, 1),
    ),
    "lanes copy one word to one place": (
        "cp.async.ca.shared.global [%s], [<<%a||%mine>>], 4; cp.async.wait_all;",
        {},
        {("race", 1, 1)},
        ("race", 1, 1),
    ),
    "two warps store one value twice": (
        "<<mov.u32 %r0, 7;||add.u32 %r0, %warp, 7;>> and.b32 %r1, %smine, 0xFFFFFF7F; st.shared.u32 [%r1], %r0; st.shared.u32 [%r1], %r0;",
        {"threads": 64},
        {("race", 1, 1)},
        ("race", 1, 1),
    ),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_the_idiom_passes_and_the_fault_does_not(name):
    body, shape, advisories, error = IDIOMS[name]

    def play(faulty):
        bench = Bench().tensor_map(0, "uint32", (32, 8), (128,), (32, 1), 0)
        bench.a[:] = range(bench.a.size)
        return bench.launch(build(body, faulty), **shape).run()

    idiom = play(False)
    assert (idiom.errors, idiom.advisories) == (set(), advisories)
    assert error in play(True).errors
