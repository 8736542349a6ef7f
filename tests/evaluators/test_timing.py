"""The timing model responds to each thing that it claims to model, by about the hardware's figure."""

from dataclasses import replace

import numpy as np
import pytest
from support import cli
from support.ptx import Bench
from support.timing import GPU, KEEP, cycles, estimated_us, lines, loop, profile, tape

from warpsmith.emulator.machine import Access
from warpsmith.evaluators.timing.constants import centre, scenarios
from warpsmith.evaluators.timing.estimate import Steady, estimate, ranges
from warpsmith.evaluators.timing.replay import Replay
from warpsmith.evaluators.timing.tape import Assumed, Node, tape_of
from warpsmith.evaluators.verdict import Timing, beats
from warpsmith.hardware import blocks_per_sm
from warpsmith.targets.target import find_target

MB = 1 << 20


def stream(megabytes, start=0, hint=""):
    """A launch that reads that many of %a, from megabyte `start`."""
    place = f"mad.lo.u32 %r8, %cta, 256, %t; mad.wide.u32 %d0, %r8, 16, %a; add.u64 %d0, %d0, {start * MB};"
    policy = f"createpolicy.fractional.L2::{hint}.b64 %d5, 1.0;" * bool(hint)
    load = "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%d0];"
    if hint:
        load = "ld.global.L2::cache_hint.v4.u32 {%r0, %r1, %r2, %r3}, [%d0], %d5;"
    use = "xor.b32 %r0, %r0, %r1; xor.b32 %r2, %r2, %r3; xor.b32 %r0, %r0, %r2; setp.ne.u32 %p0, %r0, 0; @%p0 trap;"
    return lines(place, policy, load, use), {"threads": 256, "blocks": 256 * megabytes}


def read_by_each(*launches, gpu=GPU, words=4 * MB):
    """Megabytes from HBM."""
    replay = Replay(centre(gpu))
    return [replay.outcome(each).hbm_read / MB for each in replay.add(tape(*launches, words=words))]


def test_an_empty_kernel_costs_its_launch():
    assert profile("").us == pytest.approx(GPU.boundary_us, abs=0.05)
    assert profile("griddepcontrol.launch_dependents; griddepcontrol.wait;", pdl=True).us == pytest.approx(
        GPU.pdl_boundary_us, abs=0.05
    )


def test_dependent_loads_add_up_and_independent_ones_overlap():
    def loads(address):
        each = (
            f"ld.global.u32 %r{i + 1}, [{address(i)}+{4096 * i}];\nmad.wide.u32 %d{i + 1}, %r{i + 1}, 4, %a;"
            for i in range(4)
        )
        return lines(
            "mov.u64 %d0, %a;", *each, "or.b32 %r0, %r1, %r2; or.b32 %r0, %r0, %r3; or.b32 %r0, %r0, %r4;", KEEP
        )

    assert cycles(loads("%d{}".format)) - cycles(loads(lambda _: "%d0")) == pytest.approx(3 * GPU.dram_cycles, rel=0.1)


def test_strided_accesses_waste_sectors_and_time():
    def gather(stride):
        return profile(f"mad.wide.u32 %d0, %t, {stride}, %a;\nld.global.u32 %r0, [%d0];\n" + KEEP, threads=1024)

    dense, sparse = gather(4), gather(128)
    assert [next(a.efficiency for a in p.accesses if a.kind == "global load") for p in (dense, sparse)] == [1, 1 / 8]
    assert sparse.counts.hbm_bytes > 7 * dense.counts.hbm_bytes and sparse.us > dense.us + 0.15


def test_bank_conflicts():
    def column(stride):
        return (
            profile(f"mad.lo.u32 %r1, %t, {stride}, %s; st.shared.u32 [%r1], %t;", shared=8192).accesses[0].efficiency
        )

    assert (column(4), column(128), column(132)) == (1, 1 / 32, 1)


def test_a_wide_load_of_one_address_still_takes_its_passes():
    def each(load):
        body = loop(200, lines(*[f"ld.volatile.shared.{load}, [%s];"] * 8))
        return cycles(lines("st.shared.u32 [%smine], %t; bar.sync 0;", body), threads=512) / (200 * 8 * 16)

    assert [each("u32 %r0"), each("v4.u32 {%r0, %r1, %r2, %r3}")] == pytest.approx([1, 2], rel=0.15)


def test_barriers():
    many, one = (cycles("bar.sync 0;\n" * count, threads=256) for count in (21, 1))
    assert many - one == pytest.approx(20 * (GPU.barrier_cycles + 2 * 8), rel=0.1)


def test_occupancy_sets_the_number_of_waves():
    one_wave, four_waves = (
        estimated_us("nanosleep.u32 8192;", blocks=4 * GPU.sms, shared=shared) for shared in (4096, 200_000)
    )
    assert four_waves - one_wave == pytest.approx(3 * 8.192, rel=0.03)
    limits = [
        blocks_per_sm(*block)
        for block in ((256, 32, 0), (256, 128, 0), (256, 129, 0), (32, 32, 100_000), (1024, 65, 0))
    ]
    assert limits == [8, 2, 1, 2, 0]


def test_a_large_copy_runs_at_the_sustained_bandwidth():
    vectors = "{%r0, %r1, %r2, %r3}", "{%r4, %r5, %r6, %r7}"
    body = "mad.lo.u32 %r8, %cta, 512, %t; mad.wide.u32 %d0, %r8, 16, %a; mad.wide.u32 %d1, %r8, 16, %b;"
    body += "".join(f"ld.global.v4.u32 {v}, [%d0+{4096 * i}];\n" for i, v in enumerate(vectors))
    body += "".join(f"st.global.v4.u32 [%d1+{4096 * i}], {v};\n" for i, v in enumerate(vectors))
    copy = profile(body, words=1 << 24, threads=256, blocks=8192)
    assert copy.counts.hbm_bytes == 2 << 26
    assert 0.85 < (1 + GPU.hbm_write_cost) * (1 << 26) / (GPU.sustained_tb_s * 1e6) / copy.us <= 1


def test_an_early_trigger_hides_loads_before_the_wait():
    load, wait, trigger = (
        "ld.volatile.global.u32 %r0, [%mine];",
        "griddepcontrol.wait;",
        "griddepcontrol.launch_dependents;",
    )
    work = lines("st.shared.u32 [%smine], %r0;", loop(100, "bar.sync 0;"), KEEP)
    late, early = (cycles(lines(*order, work), pdl=True) for order in ((trigger, wait, load), (trigger, load, wait)))
    assert late - early == pytest.approx(GPU.dram_cycles, rel=0.15)


def test_clusters_that_do_not_fit_the_gpcs_take_another_wave():
    def us(clusters):
        return estimated_us("nanosleep.u32 8000;", blocks=8 * clusters, cluster=8, shared=200_000)

    fit = sum(sms // 8 for sms in centre(GPU).layout)
    assert fit < GPU.sms // 8 and us(fit + 1) - us(fit) == pytest.approx(8.2, abs=0.4)


def test_hbm_never_moves_less_than_the_contract_says():
    light = tape("mov.u32 %r0, 0;" + KEEP)
    found = estimate(GPU, light, 72 * MB)
    assert found.counts.hbm_bytes == 72 * MB and found.us >= 72 * MB / (GPU.sustained_tb_s * 1e6)
    assert min(ranges(GPU, light, 72 * MB).values()) == found.us


def test_a_strong_load_comes_from_hbm_like_any_other():
    body, shape = stream(4)
    assert (
        read_by_each((body.replace("ld.global", "ld.relaxed.gpu.global"), shape)) == read_by_each((body, shape)) == [4]
    )


@pytest.mark.parametrize(("asked", "ns"), [(1000, 1024), (3000, 4096), (1_000_000, 1 << 20)])
def test_a_sleep_lasts_to_the_next_power_of_two(asked, ns):
    assert estimated_us(f"nanosleep.u32 {asked};") - estimated_us("") == pytest.approx(ns / 1e3, rel=0.05)


def test_fences_by_their_scope():
    block, chip, system = (cycles(loop(20, f"fence.acq_rel.{scope};")) / 20 for scope in ("cta", "gpu", "sys"))
    assert (chip - block, system - block) == pytest.approx((GPU.fence_cycles, GPU.system_fence_cycles), rel=0.1)


def test_atomics_on_one_address_take_turns():
    def atomics(stride):
        body = lines(
            "mad.lo.u32 %r1, %cta, 32, %t;",
            f"mad.wide.u32 %d0, %r1, {stride}, %a;",
            "atom.global.inc.u32 %r0, [%d0], 100000;",
            KEEP,
        )
        return cycles(body, words=MB, blocks=128)

    assert atomics(0) - atomics(4) == pytest.approx(128 * 32 * GPU.atomic_cycles, rel=0.1)


def test_a_loop_of_compare_and_swap_costs_a_round_trip_for_each_rival():
    retry = lines(
        "@!%first ret;",
        "ld.relaxed.gpu.global.u32 %r0, [%a];",
        "retry: add.u32 %r1, %r0, 1; mov.u32 %r2, %r0;",
        "atom.global.cas.b32 %r0, [%a], %r2, %r1;",
        "setp.ne.u32 %p0, %r0, %r2; @%p0 bra retry;",
    )
    assert cycles(retry, blocks=64) - cycles("@%first red.global.add.u32 [%a], 1;", blocks=64) > 60 * GPU.l2_cycles


def test_a_poll_ends_when_its_flag_has_landed_and_pays_for_its_sleep():
    def relay(delay, pause=""):
        poll = f"poll: {pause}\nld.acquire.gpu.global.u32 %r0, [%a];\nsetp.eq.u32 %p1, %r0, 0; @%p1 bra poll;"
        send = f"send: nanosleep.u32 {delay};\n@%first st.release.gpu.global.u32 [%a], 1;"
        return estimated_us(
            lines("setp.eq.u32 %p0, %cta, 1; @%p0 bra send;", poll, "nanosleep.u32 4096; ret;", send), blocks=2
        )

    assert relay(8192) - relay(4096) == pytest.approx(4.096, rel=0.05)
    assert relay(8192, "nanosleep.u32 2048;") > relay(8192) + 0.9


def test_a_mirrored_rank_that_sends_from_another_block_does_not_wait_for_the_next_wave():
    def us(senders):
        bench, boxes = Bench(2, trace=True), [np.zeros(4096, np.uint8) for _ in senders]
        places = [bench.machine.add_buffer("box", box, Access.READ_WRITE, rank) for rank, box in enumerate(boxes)]
        for rank, sender in enumerate(senders):
            bench.symbols = {"a": places[rank], "b": places[1 - rank]}
            body = lines(
                "shr.u32 %r1, %cta, 1; mad.wide.u32 %d0, %r1, 32, %a; mad.wide.u32 %d1, %r1, 32, %b;",
                f"and.b32 %r2, %cta, 1; setp.eq.and.u32 %p0, %r2, {sender}, %first;",
                "@%p0 st.relaxed.sys.global.u32 [%d1], 1;",
                "setp.eq.u32 %p3, %cta, 2; @%p3 nanosleep.u32 16000;",
                "poll: ld.relaxed.sys.global.u32 %r0, [%d0];\nsetp.eq.u32 %p1, %r0, 0; @%p1 bra poll;",
                "setp.ne.u32 %p2, %cta, 0; @%p2 ret;\nnanosleep.u32 16000;",
            )
            bench.launch(body, rank, blocks=200, cluster=2, shared=200_000)
        assert bench.run().errors == set()
        return Steady(centre(GPU), tape_of(bench.machine, mirrored=True))

    same, other = us((0, 0)), us((0, 1))
    assert other.us == pytest.approx(same.us, rel=0.02)
    assert other.replay.outcome(0).hops == same.replay.outcome(0).hops == 2


def test_a_loop_that_asks_only_for_what_is_missing_pays_once_for_each():
    """The senders take turns in the emulator, but on a GPU they are all as early."""

    def ask(n):
        load = f"ld.relaxed.gpu.global.u32 %r1{n}, [%a+{128 * n}];"
        return lines(f"setp.ne.u32 %p1, %r1{n}, 0; @%p1 bra has{n};", load, f"has{n}:", f"and.b32 %r0, %r0, %r1{n};")

    send = "send: mad.wide.u32 %d0, %r1, 128, %a;\nnanosleep.u32 4096;\n@%first st.relaxed.gpu.global.u32 [%d0], 1;"
    start = lines(
        "sub.u32 %r1, 8, %cta; setp.ne.u32 %p0, %cta, 0; @%p0 bra send;", *(f"mov.u32 %r1{n}, 0;" for n in range(8))
    )
    poll = lines("poll: mov.u32 %r0, 1;", *map(ask, range(8)), "setp.eq.u32 %p0, %r0, 0; @%p0 bra poll;", "ret;")
    assert profile(lines(start, poll, send), blocks=9).counts.round_trips <= 9


@pytest.mark.parametrize("slow", [1, 32])
def test_lanes_that_leave_a_poll_one_by_one_wait_once_for_the_slowest(slow):
    poll = "mad.wide.u32 %d0, %t, 128, %a;\npoll: ld.relaxed.gpu.global.u32 %r0, [%d0];\n"
    poll += "setp.eq.u32 %p1, %r0, 0; @%p1 bra poll;"
    send = lines(
        f"send: setp.eq.u32 %p1, %cta, {slow}; selp.u32 %r1, 8192, 0, %p1; nanosleep.u32 %r1;",
        "mad.wide.u32 %d0, %cta, 128, %a; @%first st.relaxed.gpu.global.u32 [%d0+-128], 1;",
    )
    body = lines("setp.ne.u32 %p0, %cta, 0; @%p0 bra send;", poll, "bar.sync 0; nanosleep.u32 4096; ret;", send)
    found = profile(body, blocks=33)
    assert found.counts.round_trips <= 2 and 8.192 + 4.096 < found.us < 8.192 + 4.096 + 2


@pytest.mark.parametrize("count", ["", "add.u32 %r2, %r2, 1;"])
def test_a_lane_may_poll_for_another_of_its_warp(count):
    poll = f"poll: {count} ld.relaxed.gpu.global.u32 %r0, [%a];\nsetp.eq.u32 %p1, %r0, 0; @%p1 bra poll;"
    send = "send: setp.eq.u32 %p0, %t, 1; @%p0 st.relaxed.gpu.global.u32 [%a], 1;"
    assert estimated_us(lines("mov.u32 %r2, 0; @!%first bra send;", poll, send)) < 8


def test_spills_and_code_beyond_the_caches_cost():
    def sums(count, turns):
        start = (f"ld.global.u32 %v{i}, [%mine+{128 * i}];" for i in range(count))
        turn = lines(*(f"mad.lo.u32 %v{i}, %v{i}, %v{(i + 7) % count}, %t;" for i in range(count)))
        total = (f"xor.b32 %r0, %r0, %v{i};" for i in range(count))
        return profile(lines(f".reg .b32 %v<{count}>; mov.u32 %r0, 0;", *start, loop(turns, turn), *total, KEEP))

    fits, spilled = sums(150, 80), sums(400, 30)
    assert spilled.launches[0].spill_bytes and spilled.us > 1.3 * fits.us
    assert "register spills" in {each.cause for each in spilled.shares}

    def unrolled(size):
        turn = lines(*(f"fma.rn.f32 %r{i % 8}, %r{i % 8}, %r{i % 8}, 1.0;" for i in range(size)))
        start, total = (
            "".join(f"add.u32 %r{i}, %t, {i};" for i in range(8)),
            "".join(f"xor.b32 %r0, %r0, %r{i};" for i in range(1, 8)),
        )
        return cycles(lines(start, loop(40_960 // size, turn), total, KEEP)) / 40_960

    assert [unrolled(size) for size in (512, 4096, 10_240)] == pytest.approx(
        [1.1, GPU.near_fetch_cycles, GPU.fetch_cycles], rel=0.2
    )


def test_a_prefetch_gains_what_it_hides_and_costs_its_bytes():
    def step(start):
        place = f"mad.wide.u32 %d0, %cta, {MB // 16}, %a;"
        ahead = "" if start is None else f"@%first cp.async.bulk.prefetch.L2.global [%d0+{start * MB}], {MB // 16};"
        return (lines(place, ahead, "nanosleep.u32 4000;"), {"blocks": 128}), stream(8)

    plain, useful, useless = (profile(*step(start), words=4 * MB) for start in (None, 0, 8))
    assert useful.us < plain.us - 0.2 and useless.us >= plain.us
    assert (useful.counts.hbm_bytes, useless.counts.hbm_bytes) == (8 * MB, 16 * MB)


@pytest.mark.parametrize(
    ("between", "hints", "again"),
    [(1, ("", ""), 0), (12, ("", ""), 1), (12, ("", "evict_first"), 0), (12, ("evict_last", ""), 1)],
)
def test_the_l2_keeps_what_fits_or_is_spared(between, hints, again):
    """As measured on an H100, evict-last spares nothing unless the host sets a part of the L2 aside."""
    launches = stream(1, hint=hints[0]), stream(between, 1, hints[1]), stream(1)
    assert read_by_each(*launches, gpu=replace(GPU, l2_mb=8)) == [1, between, again]


def test_streams_overlap_and_share_hbm():
    def end(*streams, megabytes=0):
        replay = Replay(centre(GPU))
        for each in streams:
            replay.add_node(Node(Assumed(megabytes * MB), stream=each))
        return max(replay.outcome(each).end for each in range(len(streams)))

    assert end(0, 1) == end(0) < end(0, 0) - GPU.boundary_us
    assert end(0, 1, megabytes=72) - end(0, megabytes=72) == pytest.approx(
        72 * MB / (GPU.sustained_tb_s * 1e6), rel=0.01
    )


def test_a_side_stream_begins_no_earlier_than_its_call():
    first = tape("nanosleep.u32 4000;")
    replay = Replay(centre(GPU))
    [earlier] = replay.add(first)
    [beside] = replay.add(replace(first, nodes=[replace(first.nodes[0], stream=1)]))
    assert replay.outcome(beside).start > replay.outcome(earlier).end


def test_a_gain_must_hold_under_every_set_of_constants():
    def timing(**own):
        theirs, times = (
            dict.fromkeys(scenarios(GPU), 10.0),
            dict.fromkeys(scenarios(GPU), 9.0) | {name.replace("_", " "): us for name, us in own.items()},
        )
        known = {"scenarios": times, "baselines": {"best": 10}, "baseline_scenarios": {"best": theirs}}
        return Timing(case="", us=times["centre"], floor_us=1, source="estimated", hardware="gb300", **known)

    assert beats([timing()], "best") and beats([timing(slower_hops=10)], "best")
    assert not beats([timing(slower_hops=10.05)], "best") and not beats([timing(centre=10)], "best")


def test_the_range_follows_what_a_kernel_depends_on():
    empty, load = (ranges(GPU, tape(body)) for body in ("", "ld.global.u32 %r0, [%mine];\n" + KEEP))
    assert empty["faster launches"] < empty["centre"] == empty["loaded memory"] < empty["slower launches"]
    assert load["loaded memory"] > load["centre"] + 0.2


def test_the_profile_names_the_kernels_lines_through_its_helpers():
    verdict, _ = cli("evaluate", "attn_res", "--estimate")
    source, shares = find_target("attn_res").candidate().kernel.splitlines(), verdict["cases"][0]["profile"]["shares"]
    assert not any(source[each["line"] - 1].strip().startswith(("@", "def ")) for each in shares if each["line"])
    latency = next(each for each in shares if each["cause"] == "memory latency")
    caller, helper = (source[int(each.removeprefix("kernel.py:")) - 1] for each in latency["calls"])
    assert "load_row(" in caller and ".load()" in helper and source[latency["line"] - 1] == helper
    assert any(call.startswith("reduction.py:") for each in shares for call in each["calls"])
