"""Each protocol in a safe build, which must be clean, and in faulty ones, caught with the right kind and lines."""

import numpy as np
import pytest
from support.ptx import Bench, run

from warpsmith.emulator.machine import Access

EXCHANGE = """
st.shared.u32 [%smine], %t;
{sync}
xor.b32 %r0, %t, {distance}; mad.lo.u32 %r0, %r0, 4, %s; ld.shared.u32 %r1, [%r0];
st.global.u32 [%mine], %r1;
"""


@pytest.mark.parametrize(
    ("distance", "sync", "safe"),
    [
        (32, "bar.sync 0;", True),
        (32, "bar.sync 3, 64;", True),
        (32, "bar.red.popc.u32 %r2, 0, %first;", True),
        (32, "bar.warp.sync -1;", False),
        (32, "fence.acq_rel.cta;", False),
        (32, "add.u32 %r2, %warp, 1; bar.sync %r2, 32;", False),
        (1, "bar.warp.sync -1;", True),
        (1, "and.b32 %r2, %t, 30; shl.b32 %r2, 3, %r2; bar.warp.sync %r2;", True),
        (2, "and.b32 %r2, %t, 30; shl.b32 %r2, 3, %r2; bar.warp.sync %r2;", False),
        (1, "@%first bra L; bar.warp.sync -1; bra M; L: bar.warp.sync -1; M:", True),
        (1, "shfl.sync.bfly.b32 %r2, %t, 1, 31, -1;", False),
        (1, "", False),
    ],
)
@pytest.mark.parametrize("seed", [0, 5])
def test_exchange_through_shared_memory(distance, sync, safe, seed):
    bench = Bench(schedule_seed=seed).launch(EXCHANGE.format(sync=sync, distance=distance), threads=64).run()
    if safe:
        assert bench.findings == []
        assert list(bench.a[:64]) == [t ^ distance for t in range(64)]
    else:
        assert ("race", 1, 3) in bench.errors


@pytest.mark.parametrize("sync", ["bar.sync 0;", ""])
def test_reuse_must_wait_for_every_reader(sync):
    body = f"""
@%first st.shared.u32 [%s], 1;
bar.sync 0; ld.shared.u32 %r0, [%s]; st.global.u32 [%mine], %r0;
setp.ge.u32 %p0, %t, 64; @%p0 bar.sync 1, 64; {sync}
setp.eq.u32 %p1, %t, 127; @%p1 st.shared.u32 [%s], 2;
"""
    assert run(body, threads=128).errors == (set() if sync else {("race", 2, 4)})


@pytest.mark.parametrize(("write_first", "errors"), [(True, set()), (False, {("race", 2, 4)})])
def test_arrive_publishes_only_what_came_before(write_first, errors):
    write, arrive = "st.shared.u32 [%smine], %t;", "bar.arrive 1, 64;"
    body = f"""
setp.eq.u32 %p0, %warp, 1; @%p0 bra CONSUME;
{write + arrive if write_first else arrive + write}
ret; CONSUME: bar.sync 1, 64;
ld.shared.u32 %r0, [%smine+-128];
"""
    assert run(body, threads=64).errors == errors


@pytest.mark.parametrize(("step", "errors"), [(2, set()), (1, {("race", 1, 2)})])
def test_bytes_of_one_word_are_separate(step, errors):
    body = f"""
mad.wide.u32 %d0, %t, {step}, %a; add.u32 %r0, %t, 1; st.global.u8 [%d0], %r0;
add.u32 %r0, %t, 100; st.global.u8 [%d0+1], %r0;
"""
    assert run(body).errors == errors


def test_identical_writes_are_advisory_and_different_ones_are_not():
    same = run("st.global.u32 [%a], 7; ld.global.u32 %r0, [%a];", threads=64, blocks=2)
    assert [(finding.kind, finding.severity) for finding in same.findings] == [("race", "advisory")]
    assert run("@%first st.global.u32 [%a], %cta;", blocks=2).errors == {("race", 1, 1)}


PRODUCER = """
add.u32 %r0, %t, 1; st.global.u32 [%mine], %r0;
{release}
"""
CONSUMER = """
mov.u32 %r1, 0;
@!%first bra SEEN; POLL: {poll} %r1, [%b]; setp.eq.u32 %p1, %r1, 0; @%p1 bra POLL; SEEN: {acquire}
ld.global.u32 %r2, [%mine]; mad.wide.u32 %d0, %t, 4, %b; st.global.u32 [%d0+16], %r2;
"""
FLAGS = [
    ("bar.sync 0; @%first st.release.S.u32 [%b], 1;", "ld.acquire.S.u32", "bar.sync 0;", True),
    ("bar.sync 0; @%first red.release.S.add.u32 [%b], 1;", "ld.acquire.S.u32", "bar.sync 0;", True),
    (
        "bar.sync 0; fence.acq_rel.S; @%first st.relaxed.S.u32 [%b], 1;",
        "ld.relaxed.S.u32",
        "fence.sc.S; bar.sync 0;",
        True,
    ),
    ("fence.sc.S; bar.sync 0; @%first st.volatile.u32 [%b], 1;", "ld.volatile.u32", "bar.sync 0; fence.sc.S;", True),
    ("bar.sync 0; @%first st.relaxed.S.u32 [%b], 1;", "ld.acquire.S.u32", "bar.sync 0;", False),
    ("bar.sync 0; @%first st.release.S.u32 [%b], 1;", "ld.relaxed.S.u32", "bar.sync 0;", False),
    ("@%first st.release.S.u32 [%b], 1;", "ld.acquire.S.u32", "bar.sync 0;", False),
    ("bar.sync 0; @%first st.release.S.u32 [%b], 1;", "ld.acquire.S.u32", "", False),
    ("bar.sync 0; fence.sc.cta; @%first st.relaxed.S.u32 [%b], 1;", "ld.acquire.S.u32", "bar.sync 0;", False),
    ("bar.sync 0; @%first st.release.S.u32 [%b], 1;", "ld.relaxed.S.u32", "fence.sc.cta; bar.sync 0;", False),
]


def flag_bodies(release, poll, acquire, scope):
    bodies = PRODUCER.format(release=release), CONSUMER.format(poll=poll, acquire=acquire)
    return [body.replace(".S.", f".{scope}.").replace(".S;", f".{scope};") for body in bodies]


@pytest.mark.parametrize(("release", "poll", "acquire", "safe"), FLAGS)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_flag_between_ranks(release, poll, acquire, safe, seed):
    producer, consumer = flag_bodies(release, poll, acquire, "sys")
    bench = Bench(ranks=2, schedule_seed=seed).launch(consumer, 0, threads=64).launch(producer, 1, threads=64).run()
    assert bench.errors == (set() if safe else {("race", 1, 3)})
    assert not safe or list(bench.b[4:68]) == list(range(1, 65))


def test_gpu_scope_does_not_reach_another_rank():
    producer, consumer = flag_bodies(*FLAGS[0][:3], "gpu")
    bench = Bench(ranks=2).launch(consumer, 0).launch(producer, 1).run()
    assert bench.errors == {("race", 1, 3), ("race", 2, 2)}
    assert any("scope" in finding.message for finding in bench.findings)


@pytest.mark.parametrize(
    ("order", "safe"), [("acq_rel.gpu", True), ("release.gpu", False), ("acquire.gpu", False), ("acq_rel.cta", False)]
)
def test_last_block_sums_and_resets_the_counter(order, safe):
    body = f"""
@!%first ret; mad.wide.u32 %d0, %cta, 4, %a; st.global.u32 [%d0], %cta;
atom.{order}.add.u32 %r0, [%b], 1; setp.ne.u32 %p0, %r0, 3; @%p0 ret;
ld.global.v4.u32 {{%r1, %r2, %r3, %r4}}, [%a];
add.u32 %r1, %r1, %r2; add.u32 %r3, %r3, %r4; add.u32 %r1, %r1, %r3; st.global.v2.u32 [%b], {{0, %r1}};
"""
    bench = run(body, blocks=4)
    assert (bench.findings == [] and list(bench.b[:2]) == [0, 6]) if safe else ("race", 1, 3) in bench.errors


def test_atomics_do_not_race_with_each_other_but_do_with_a_plain_initialisation():
    count = "red.shared.add.u32 [%s], 1; bar.sync 0; ld.shared.u32 %r0, [%s]; st.global.u32 [%mine], %r0;"
    safe = run(f"@%first st.shared.u32 [%s], 0; bar.sync 0;\n{count}", threads=96)
    assert safe.findings == [] and set(safe.a[:96]) == {96}
    assert run(f"@%first st.shared.u32 [%s], 0;\n{count}", threads=96).errors == {("race", 1, 2)}


def test_a_mailbox_reader_may_rearm_what_it_has_seen():
    send = "add.u32 %r0, %t, 1; st.volatile.global.u32 [%mine], %r0;"
    receive = (
        "POLL: ld.volatile.global.u32 %r0, [%mine]; setp.eq.u32 %p0, %r0, 0; @%p0 bra POLL;\nst.global.u32 [%mine], 0;"
    )
    assert Bench(ranks=2).launch(receive, 0).launch(send, 1).run().findings == []
    assert Bench(ranks=2).launch("st.global.u32 [%mine], 0;", 0).launch(send, 1).run().errors == {("race", 1, 1)}


TRIGGER, WAIT = "griddepcontrol.launch_dependents;", "griddepcontrol.wait;"
WRITE = f"{WAIT} {TRIGGER} add.u32 %r0, %t, 1; st.global.u32 [%mine], %r0;"


@pytest.mark.parametrize(
    ("wait", "load", "pdl", "safe"),
    [
        (WAIT, "ld.global", True, True),
        ("", "ld.global", False, True),
        (f"@%first {WAIT} bar.sync 0;", "ld.global", True, True),
        ("", "ld.global", True, False),
        (f"setp.eq.u32 %p0, %warp, 0; @%p0 {WAIT}", "ld.global", True, False),
        (WAIT, "ld.global.nc", True, False),
        ("", "ld.global.nc", False, True),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_pdl_overlap(wait, load, pdl, safe, seed):
    reader = f"mov.u32 %r9, 0; {wait}\n{load}.u32 %r0, [%mine];"
    bench = Bench(schedule_seed=seed).launch(WRITE, threads=64).launch(reader, threads=64, pdl=pdl).run()
    assert bench.errors == (set() if safe else {("pdl_race", 1, 2)})


@pytest.mark.parametrize(("middle", "safe"), [(WAIT + TRIGGER, True), (TRIGGER + WAIT, False)])
def test_an_early_read_of_the_launch_before_last(middle, safe):
    bench = Bench().launch(WRITE).launch(middle, pdl=True).launch("ld.global.u32 %r0, [%mine];", pdl=True).run()
    assert bench.errors == (set() if safe else {("pdl_race", 1, 1)})


@pytest.mark.parametrize(("wait", "errors"), [(WAIT, set()), ("", {("pdl_race", 1)})])
def test_the_first_launch_waits_for_what_came_before(wait, errors):
    assert Bench(access=Access.PRODUCED).launch(f"{wait} ld.global.u32 %r0, [%mine];", pdl=True).run().errors == errors


@pytest.mark.parametrize(
    ("wait", "safe"),
    [
        ("cp.async.wait_all; bar.sync 0;", True),
        ("cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;", True),
        ("cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;", False),
        ("cp.async.wait_group 0; bar.sync 0;", False),
        ("bar.sync 0; cp.async.wait_all;", False),
    ],
)
def test_an_asynchronous_copy_is_an_actor_of_its_own(wait, safe):
    bench = Bench()
    bench.b[:64] = np.arange(64) + 100
    body = EXCHANGE.replace(
        "st.shared.u32 [%smine], %t;", "mad.wide.u32 %d0, %t, 4, %b; cp.async.ca.shared.global [%smine], [%d0], 4;"
    )
    bench.launch(body.format(sync=wait, distance=32), threads=64).run()
    assert (bench.findings == [] and bench.a[0] == 132) if safe else ("race", 1, 3) in bench.errors


MEET, RELAXED = "barrier.cluster.arrive; barrier.cluster.wait;", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"


@pytest.mark.parametrize(
    ("before", "after", "error"),
    [
        (RELAXED, MEET, None),
        ("", MEET, ("cluster_lifetime", 2)),
        (RELAXED, RELAXED, ("race", 2, 4)),
        (RELAXED, "ret;", "cluster_lifetime"),
    ],
)
def test_shared_memory_of_a_peer(before, after, error):
    body = f"""
xor.b32 %r0, %cta, 1; mapa.shared::cluster.u32 %r1, %smine, %r0; {before}
st.shared::cluster.u32 [%r1], %cta;
{after}
ld.shared.u32 %r2, [%smine]; mad.wide.u32 %d0, %cta, 128, %mine; st.global.u32 [%d0], %r2;
"""
    bench = run(body, blocks=2, cluster=2)
    if error is None:
        assert bench.findings == [] and list(bench.a[:64]) == [1] * 32 + [0] * 32
    else:
        assert error in bench.errors or {kind for kind, *_ in bench.errors} == {error}


@pytest.mark.parametrize(("poll", "errors"), [("ld.relaxed.sys", set()), ("mov", {("race", 1, 2)})])
def test_a_flag_that_was_seen_may_be_rearmed_at_a_narrower_scope(poll, errors):
    bench = Bench(2)
    for epoch in range(5):
        for rank in range(2):
            mine, theirs = 4 * rank + 8 * (epoch % 2), 4 - 4 * rank + 8 * (epoch % 2)
            look = f"{poll}.u32 %r0, {'1' if poll == 'mov' else f'[%a+{mine}]'};"
            body = f"""fence.acq_rel.sys; st.relaxed.sys.u32 [%a+{theirs}], 1;
L: {look} setp.eq.u32 %p0, %r0, 0; @%p0 bra L; fence.acq_rel.sys; st.relaxed.gpu.u32 [%a+{mine}], 0;"""
            bench.launch(body, rank, threads=1)
    assert bench.run().errors == errors
