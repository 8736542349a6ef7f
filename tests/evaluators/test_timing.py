"""The timing model responds to each thing that it claims to model, by about the hardware's figure."""

import pytest
from support.ptx import Bench

from warpsmith.evaluators.timing.estimate import estimate
from warpsmith.hardware import GPUS, blocks_per_sm

GPU = GPUS["gb300"]
KEEP = " st.global.u32 [%b], %r0;"


def profile(body, words=1 << 16, **shape):
    bench = Bench(words=words, trace=True, budget=10**8).launch(body, **shape).run()
    assert bench.errors == set()
    return estimate(GPU, bench.machine)


def cycles(body, **shape):
    return profile(body, **shape).us * GPU.clock_ghz * 1e3


def test_an_empty_kernel_costs_its_launch():
    assert profile("").us == pytest.approx(GPU.boundary_us, abs=0.05)
    assert profile("", pdl=True).us == pytest.approx(GPU.pdl_boundary_us, abs=0.05)


def test_dependent_loads_add_up_and_independent_ones_overlap():
    chained = "".join(
        f"ld.global.u32 %r{i + 1}, [%d{i}+{4096 * i}]; mad.wide.u32 %d{i + 1}, %r{i + 1}, 4, %a;" for i in range(4)
    )
    apart = "".join(
        f"ld.global.u32 %r{i + 1}, [%d0+{4096 * i}]; mad.wide.u32 %d{i + 1}, %r{i + 1}, 4, %a;" for i in range(4)
    )
    slow, fast = (cycles(f"mov.u64 %d0, %a; {body}") for body in (chained, apart))
    assert slow - fast == pytest.approx(3 * GPU.dram_cycles, rel=0.05)


def test_strided_accesses_waste_sectors_and_time():
    def gather(stride):
        return profile(f"mad.wide.u32 %d0, %t, {stride}, %a; ld.global.u32 %r0, [%d0];" + KEEP, threads=1024)

    dense, sparse = gather(4), gather(128)
    assert [next(a.efficiency for a in p.accesses if a.kind == "global load") for p in (dense, sparse)] == [1, 1 / 8]
    assert sparse.counts.hbm_bytes > 7 * dense.counts.hbm_bytes and sparse.us > dense.us + 0.15


def test_bank_conflicts():
    def column(stride):
        return (
            profile(f"mad.lo.u32 %r1, %t, {stride}, %s; st.shared.u32 [%r1], %t;", shared=8192).accesses[0].efficiency
        )

    assert (column(4), column(128), column(132)) == (1, 1 / 32, 1)


def test_barriers():
    assert cycles("bar.sync 0;" * 21, threads=256) - cycles("bar.sync 0;", threads=256) == pytest.approx(
        20 * 38, rel=0.1
    )


def test_occupancy_sets_the_number_of_waves():
    body = "ld.global.u32 %r0, [%mine];" + KEEP
    one_wave, four_waves = (cycles(body, blocks=4 * GPU.sms, shared=shared) for shared in (4096, 200_000))
    assert four_waves - one_wave > 3 * GPU.l2_cycles
    limits = [
        blocks_per_sm(*block)
        for block in ((256, 32, 0), (256, 128, 0), (256, 129, 0), (32, 32, 100_000), (1024, 65, 0))
    ]
    assert limits == [8, 2, 1, 2, 0]


def test_a_large_copy_runs_at_the_sustained_bandwidth():
    vectors = "{%r0, %r1, %r2, %r3}", "{%r4, %r5, %r6, %r7}"
    body = "mad.lo.u32 %r8, %cta, 512, %t; mad.wide.u32 %d0, %r8, 16, %a; mad.wide.u32 %d1, %r8, 16, %b;"
    body += "".join(f"ld.global.v4.u32 {v}, [%d0+{4096 * i}];" for i, v in enumerate(vectors))
    body += "".join(f"st.global.v4.u32 [%d1+{4096 * i}], {v};" for i, v in enumerate(vectors))
    copy = profile(body, words=1 << 24, threads=256, blocks=8192)
    assert copy.counts.hbm_bytes == 2 << 26
    assert 0.85 < (1 + GPU.hbm_write_cost) * (1 << 26) / (GPU.sustained_tb_s * 1e6) / copy.us <= 1


def test_an_early_trigger_hides_loads_before_the_wait():
    load, wait, trigger = "ld.global.u32 %r0, [%mine];", "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
    work = "add.u32 %r0, %r0, 1;" + "bar.sync 0;" * 100 + KEEP
    late, early = (cycles(order + work, pdl=True) for order in (trigger + wait + load, trigger + load + wait))
    assert late - early == pytest.approx(GPU.dram_cycles, rel=0.1)
    assert cycles(load + wait + work, pdl=True) == pytest.approx(late, rel=0.02)
