"""Tensor maps that a kernel changes, and tensor copies of single rows."""

import numpy as np
import pytest
from support.ptx import Bench, await_phase
from test_known_faults import INIT, build, check

START = f"@!%first ret; {INIT.format(1)} add.u64 %d0, %a, 4096; add.u64 %d1, %b, 1024;"
REPLACE = "tensormap.replace.tile.global_address.global.b1024.b64 [%d1], %d0;"
RELEASE = "fence.proxy.tensormap::generic.release.gpu;"
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [%d1], 128;"
LOAD = (
    "mbarrier.arrive.expect_tx.shared.b64 _, [%s], 128; "
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%s+1024], [%d1, {0, 1}], [%s];"
)
DONE, KEEP = await_phase("%s", 0), "ld.shared.u32 %r0, [%s+1028]; st.global.u32 [%b], %r0;"
# Changes a copy in shared memory, as the DSL's TensorMapManager does.
THROUGH_SHARED = f"""{INIT.format(1)} add.u64 %d0, %a, 4096; add.u64 %d1, %b, 1024; mad.wide.u32 %d2, %t, 4, %d1; ld.global.u32 %r1, [%d2]; st.shared.u32 [%smine+128], %r1; bar.warp.sync -1; @%first tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%s+128], %d0; bar.warp.sync -1;
tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%d1], [%s+128], 128; @!%first ret;"""


def bench():
    made = Bench().tensor_map(1024, "uint32", (32, 8), (128,), (32, 1), 0)
    made.a[:] = np.arange(made.a.size)
    return made


FAULTS = {
    "no release": (f"{START} {REPLACE} <<{RELEASE}||>>\n{ACQUIRE} {LOAD} {DONE} {KEEP}", (1, 2)),
    "no acquire": (f"{START} {REPLACE} {RELEASE}\n<<{ACQUIRE}||>> {LOAD} {DONE} {KEEP}", (1, 2)),
    "an acquire before the change": (
        f"{START} {ACQUIRE} {REPLACE} {RELEASE}\n<<{ACQUIRE}||>> {LOAD} {DONE} {KEEP}",
        (1, 2),
    ),
    "no acquire after a fenced copy": (f"{THROUGH_SHARED}\n<<{ACQUIRE}||>> {LOAD} {DONE} {KEEP}", (2, 3)),
    "a change under a load": (
        f"{START} {REPLACE} {RELEASE} {ACQUIRE} {LOAD} <<{DONE}||>>\n{REPLACE.replace('%d0', '%a')} {DONE} {KEEP}",
        (1, 2),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_changed_map_needs_its_fences(name):
    body, lines = FAULTS[name]
    check(lambda faulty: bench().launch(build(body, faulty)).run(), ("tensor_map", *lines))
    assert bench().launch(build(body, False)).run().b[0] == 1024 + 32 + 1


def test_each_block_acquires_for_itself():
    body = f"""{START} setp.eq.u32 %p0, %cta, 0; @%p0 {REPLACE} @%p0 {RELEASE} @%p0 {ACQUIRE} @%p0 st.release.gpu.u32 [%b+4], 1;
L: ld.acquire.gpu.u32 %r1, [%b+4]; setp.eq.u32 %p1, %r1, 0; @%p1 bra L; <<{ACQUIRE}||>> {LOAD} {DONE}"""
    check(lambda faulty: bench().launch(build(body, faulty), blocks=2).run(), ("tensor_map", 1, 2))


def test_a_map_from_the_host():
    body = f"{START} <<{ACQUIRE}||>> {LOAD} {DONE}"
    check(lambda faulty: bench().launch(build(body, faulty)).run(), ("tensor_map", 1))


def test_a_map_from_an_earlier_launch_is_only_advisory():
    done = bench().launch(f"{START} {REPLACE}").launch(f"{START} {LOAD} {DONE} {KEEP}").run()
    assert (done.errors, done.advisories, done.b[0]) == (set(), {("tensor_map", 1)}, 1024 + 32 + 1)


def test_a_changed_shape():
    body = f"{START} tensormap.replace.tile.global_dim.global.b1024.b32 [%d1], 0, <<2||1>>; {RELEASE} {ACQUIRE} {LOAD} {DONE} {KEEP}"
    assert [bench().launch(build(body, narrow)).run().b[0] for narrow in (False, True)] == [33, 0]


def test_four_rows_are_gathered_and_scattered():
    body = f"""{START} {ACQUIRE} mbarrier.arrive.expect_tx.shared.b64 _, [%s], 512;
cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.mbarrier::complete_tx::bytes [%s+1024], [%d1, {{0, 3, 0, 9, 1}}], [%s]; {DONE}
cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [%d1, {{0, 4, 5, 6, 7}}], [%s+1024]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    done = bench().launch(body).run()
    assert not done.findings and done.a[129:256:32].tolist() == [97, 1, 0, 33]
