"""Tiny kernels that measure the card, and not a target. device/ceilings.py launches them.

Each takes two addresses, `source` and `target`, and two numbers, `count` and `span`. They are PTX, so that no compiler
stands between a probe and the instruction that it measures.
"""

from collections.abc import Iterator
from typing import NamedTuple

from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.format import Bundle, Launch, Relocation
from warpsmith.device.ceilings import BULK_STAGES, CODE_INSTRUCTIONS, REPEATS, VECTORS

_SYMBOLS = ("source", "target", "count", "span")
_ENTRY = """.visible .entry {name}(.param .u64 source, .param .u64 target, .param .u64 count, .param .u64 span) {{
  .reg .pred %p, %first; .reg .b32 %n, %span, %t, %block, %thread, %threads, %v, %s, %r<20>; .reg .f32 %f<16>;
  .reg .b64 %a, %b, %d<4>;
  ld.param.u64 %a, [source]; ld.param.u64 %b, [target]; ld.param.u32 %n, [count]; ld.param.u32 %span, [span];
  mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %r0, %ntid.x; mov.u32 %r1, %nctaid.x;
  mad.lo.u32 %thread, %block, %r0, %t; mul.lo.u32 %threads, %r0, %r1; setp.eq.u32 %first, %t, 0;
  mov.u32 %v, 0; mov.u32 %s, shared;
  {setup}
  setp.le.s32 %p, %n, 0; @%p bra done;
again: .pragma "nounroll";
  {body}
  sub.s32 %n, %n, {step}; setp.gt.s32 %p, %n, 0; @%p bra again;
done:
  {finish}
  setp.eq.u32 %p, %v, 0x5EED5EED; @%p st.global.u32 [%b], %v;
  ret;
}}
"""  # The last store as good as never happens, but it keeps what leads to %v.
_PDL = "griddepcontrol.launch_dependents; griddepcontrol.wait;"
_CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
_SEED_FLOATS = " ".join(f"cvt.rn.f32.u32 %f{i}, %t; add.f32 %f{i}, %f{i}, {i}.0;" for i in range(16))
_SUM_FLOATS = " ".join(f"add.f32 %f0, %f0, %f{i};" for i in range(1, 16)) + " mov.b32 %v, %f0;"


class _Probe(NamedTuple):
    """`body` runs until `step` has been taken from `count` often enough to use it up."""

    name: str
    body: str
    setup: str = ""
    finish: str = ""
    step: str = "1"


def probe_bundle(arch: str) -> Bundle:
    probes = [*_launches(), *_latencies(), *_streams(), *_synchronization(), *_arithmetic()]
    head = f".version 8.8\n.target {arch}\n.address_size 64\n.extern .shared .align 128 .b8 shared[];\n"
    parameters = (bytes(8),) * len(_SYMBOLS), tuple(Relocation(i, 0, 8, name) for i, name in enumerate(_SYMBOLS))
    launches = [Launch(probe.name, (1, 1, 1), (1, 1, 1), (1, 1, 1), 0, False, False, *parameters) for probe in probes]
    return assemble(head + "".join(_ENTRY.format(**probe._asdict()) for probe in probes), launches, arch)


def _launches() -> Iterator[_Probe]:
    spin = "mov.u32 %r2, %clock; wait: mov.u32 %r3, %clock; sub.u32 %r3, %r3, %r2; setp.lt.u32 %p, %r3, %span;"
    yield _Probe("spin", f"{spin} @%p bra wait;", _PDL)
    yield _Probe("sleep", "nanosleep.u32 %span;")


def _latencies() -> Iterator[_Probe]:
    """One thread follows a chain of indices, and each call goes on from the last."""
    loads = {"l1": "ld.global.ca", "l2": "ld.global.cg"}
    resume = {"setup": "ld.global.u32 %v, [%b];", "finish": "st.global.u32 [%b], %v;"}
    for name, load in loads.items():
        yield _Probe(f"chase_{name}", f"mad.wide.u32 %d0, %v, 4, %a; {load}.u32 %v, [%d0];" * REPEATS, **resume)
    yield _Probe(
        "chase_shared", "ld.volatile.shared.u32 %v, [%v];" * REPEATS, "st.shared.u32 [%s], %s; mov.u32 %v, %s;"
    )
    peer = "xor.b32 %r2, %block, 1; mapa.shared::cluster.u32 %v, %s, %r2; mapa.shared::cluster.u32 %r3, %s, %block;"
    peer += f"st.shared.u32 [%s], %r3; {_CLUSTER_SYNC}"
    yield _Probe("chase_peer", "ld.volatile.shared::cluster.u32 %v, [%v];" * REPEATS, peer, _CLUSTER_SYNC)


def _streams() -> Iterator[_Probe]:
    """`count` vectors of 16 bytes, in turns of VECTORS a thread."""
    setup = f"""sub.s32 %n, %n, %thread;
      mad.wide.u32 %a, %thread, 16, %a; mad.wide.u32 %d3, %thread, 16, %b; mul.wide.u32 %d1, %threads, 16;
      mul.lo.u32 %r3, %threads, {VECTORS};"""
    vectors = ["{" + ", ".join(f"%r{4 + 4 * i + j}" for j in range(4)) + "}" for i in range(VECTORS)]
    total = " ".join(f"xor.b32 %v, %v, %r{4 + i};" for i in range(4 * VECTORS))
    loads = " ".join(f"ld.global.v4.u32 {each}, [%a]; add.u64 %a, %a, %d1;" for each in vectors)
    stores = " ".join(f"st.global.v4.u32 [%d3], {each}; add.u64 %d3, %d3, %d1;" for each in vectors)
    yield _Probe("read", loads + total, setup, step="%r3")
    yield _Probe("prefetch", "prefetch.global.L2 [%a]; add.u64 %a, %a, %d1;", setup, step="%threads")
    yield _Probe("copy", loads + stores, setup, step="%r3")
    yield _Probe("write", stores, setup + "".join(f"mov.u32 %r{4 + i}, %t;" for i in range(4 * VECTORS)), step="%r3")
    yield from _bulk_streams()


def _bulk_streams() -> Iterator[_Probe]:
    """One thread a block moves `count` pieces of `span` bytes."""
    place = "mad.wide.u32 %a, %block, %span, %a; mul.wide.u32 %d1, %r1, %span;"

    def issue(stage: int) -> str:
        return f"""mbarrier.arrive.expect_tx.shared.b64 _, [%s+{8 * stage}], %span;
          mad.lo.u32 %r3, %span, {stage}, %s; add.u32 %r4, %s, {8 * stage};
          cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r3+128], [%a], %span, [%r4];
          add.u64 %a, %a, %d1;"""

    def wait(stage: int) -> str:
        return f"{{ wait: mbarrier.try_wait.parity.shared.b64 %p, [%s+{8 * stage}], %r2; @!%p bra wait; }}"

    for name, stages in (("bulk_one", range(1)), ("bulk", range(BULK_STAGES))):
        setup = "".join(f"mbarrier.init.shared.b64 [%s+{8 * stage}], 1;" for stage in stages)
        setup += f"fence.proxy.async; mov.u32 %r2, 0; sub.s32 %n, %n, {len(stages)}; {place}"
        body = "".join(wait(stage) + issue(stage) for stage in stages) + "xor.b32 %r2, %r2, 1;"
        yield _Probe(name, body, setup + "".join(map(issue, stages)), "".join(map(wait, stages)), str(len(stages)))


def _synchronization() -> Iterator[_Probe]:
    yield _Probe("barrier", "bar.sync 0;" * REPEATS)
    yield _Probe("relaxed_cluster_barrier", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" * REPEATS)
    for scope in ("gpu", "sys"):
        yield _Probe(f"fence_{scope}", f"fence.acq_rel.{scope};")
    yield _Probe("contend_add", "red.global.add.f32 [%b+128], 1.0;" * REPEATS)
    # Two sides, which are blocks or ranks, take turns to raise each other's flag. Each keeps the score beside its own.
    sides = """add.u32 %r2, %block, %span; mad.wide.u32 %d0, %r2, 256, %a; xor.b32 %r3, %r2, 1;
      mad.wide.u32 %d1, %r3, 256, %b; ld.global.u32 %r4, [%d0+128]; setp.eq.u32 %first, %r2, 0;"""
    rally = """add.u32 %r4, %r4, 1; @%first st.relaxed.sys.global.u32 [%d1], %r4;
      wait: ld.relaxed.sys.global.u32 %r5, [%d0]; setp.lt.u32 %p, %r5, %r4; @%p bra wait;
      @!%first st.relaxed.sys.global.u32 [%d1], %r4;"""
    yield _Probe("rally", rally, sides, "st.global.u32 [%d0+128], %r4;")


def _arithmetic() -> Iterator[_Probe]:
    def mma(first: int) -> str:
        sums = "{" + ", ".join(f"%f{first + i}" for i in range(4)) + "}"
        return f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, {{%t, %t, %t, %t}}, {{%t, %t}}, {sums};"

    yield _Probe("mma", "".join(mma(4 * (i % 4)) for i in range(REPEATS)), _SEED_FLOATS, _SUM_FLOATS)
    for size in CODE_INSTRUCTIONS:
        body = "\n".join(f"fma.rn.f32 %f{i % 16}, %f{i % 16}, %f{i % 16}, 1.0;" for i in range(size))
        yield _Probe(f"code_{size}", body, _SEED_FLOATS, _SUM_FLOATS)
