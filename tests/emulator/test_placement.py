"""Which blocks are resident together, and blocks that take over the work of those that are not."""

import numpy as np
import pytest
from support.ptx import Bench, await_phase
from test_known_faults import ALLOCATE, CLUSTER_SYNC, FREE, INIT, build, check

from warpsmith import hardware
from warpsmith.bundle.format import BundleError
from warpsmith.hardware import GPUS

WHOLE_SM = 200 << 10
GRID_BARRIER = """@%first red.release.gpu.add.u32 [%a], 1; mov.u32 %r1, %nctaid.x;
L: ld.acquire.gpu.u32 %r0, [%a]; setp.lt.u32 %p0, %r0, %r1; @%p0 bra L;"""


def hangs(body, **shape):
    kinds = {kind for kind, *_ in Bench().launch(body, **shape).run().errors}
    assert kinds <= {"deadlock"}
    return bool(kinds)


@pytest.mark.parametrize(
    ("cluster", "shared", "fitting"), [(8, WHOLE_SM, 15), (16, WHOLE_SM, 7), (2, WHOLE_SM, 76), (1, 100 << 10, 304)]
)
def test_a_grid_barrier_needs_every_cluster_resident(cluster, shared, fitting):
    outcomes = [hangs(GRID_BARRIER, blocks=n * cluster, cluster=cluster, shared=shared) for n in (fitting, fitting + 1)]
    assert outcomes == [False, True]


def test_no_layout_has_more_sms_than_its_card():
    for gpu in GPUS.values():
        assert {sum(layout) for layout in hardware.gpc_layouts(gpu)} == {gpu.sms}


def test_tensor_memory_limits_the_blocks_of_an_sm():
    def body(columns):
        give_up = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
        return f"{ALLOCATE} {give_up} {GRID_BARRIER} {FREE}".replace(", 32;", f", {columns};")

    assert [hangs(body(columns), blocks=153) for columns in (256, 512)] == [False, True]


def test_a_launch_cannot_join_an_sm_whose_carveout_is_too_small():
    """The first launch is on every SM, and stays until the second has run."""
    first = "griddepcontrol.launch_dependents; L: ld.acquire.gpu.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;"

    def play(shared):
        bench = Bench().launch(first, threads=1024, blocks=152, shared=0)
        return bench.launch("@%first st.release.gpu.u32 [%a], 1;", pdl=True, shared=shared).run().errors

    assert (play(0), play(WHOLE_SM)) == (set(), {("deadlock", 1)})


def test_a_cluster_that_no_gpc_holds_is_refused():
    small = hardware.gpu_named("h100-8sm")
    assert hardware.resident_clusters(small, 16, 1) == 0
    with pytest.raises(BundleError, match="does not fit in a GPC"):
        Bench(gpu=small).launch("ret;", blocks=16, cluster=16, shared=WHOLE_SM)


TRY = "@%first clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes{}.b128 [%s+16], [%s];"
ANSWER = """{ .reg .b128 answer; ld.shared.b128 answer, [%s+16]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p0, answer; @%p0 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, answer; }"""
PHASE = await_phase("%s", "%r2")


def stealing(cluster):
    """Each block counts the block numbers that it takes on."""
    ask = TRY.format("") if cluster == 1 else f"@!%p1 bra N; {TRY.format('.multicast::cluster::all')} N:"
    return f"""{INIT.format(1)} mov.u32 %r3, %cluster_ctarank; sub.u32 %r0, %cta, %r3; mov.u32 %r2, 0; setp.eq.u32 %p1, %r3, 0; {CLUSTER_SYNC} L: add.u32 %r0, %r0, %r3; mad.wide.u32 %d0, %r0, 4, %a; @%first red.add.u32 [%d0], 1;
@%first mbarrier.arrive.expect_tx.shared.b64 _, [%s], 16; {ask} <<{PHASE}||>>
{ANSWER} {PHASE} xor.b32 %r2, %r2, 1; fence.proxy.async; {CLUSTER_SYNC} @%p0 bra L; @%first red.add.u32 [%b], 1;"""


@pytest.mark.parametrize("cluster", [1, 4])
def test_cancelled_blocks_are_done_once_by_others(cluster):
    def play(faulty):
        return Bench().launch(build(stealing(cluster), faulty), blocks=400, cluster=cluster, shared=WHOLE_SM).run()

    check(play, ("race", 2, 3))
    done = play(False)
    assert np.array_equal(done.a[:401], [1] * 400 + [0]) and done.b[0] <= 152
