"""Our own PTX for the access patterns of the corpus's microbenchmarks.

Those run for thousands of turns. Two short runs of ours give the time of one turn, which is scaled to their length.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warpsmith.bundle.assembler import assemble, one_statement_a_line
from warpsmith.bundle.format import Launch, Relocation
from warpsmith.emulator import tensor_map
from warpsmith.emulator.machine import Access, Machine
from warpsmith.evaluators.timing.tape import Tape, tape_of
from warpsmith.hardware import MAX_SHARED_PER_BLOCK, Gpu

VOLUME = 2 << 30
_KERNEL = """.version 9.0
.target {arch}
.address_size 64
.extern .shared .align 1024 .b8 shared[];
.entry pattern(.param .u64 source, .param .u32 turns) {{
.reg .pred %p, %first; .reg .b32 %t, %n, %i, %s, %block, %blocks, %r<12>; .reg .b64 %a, %d<4>; .reg .b16 %mask;
ld.param.u64 %a, [source]; ld.param.u32 %n, [turns]; mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x;
mov.u32 %blocks, %nctaid.x; mov.u32 %s, shared; mov.u32 %i, 0; setp.eq.u32 %first, %t, 0;
{setup}
again: .pragma "nounroll"; {turn} add.u32 %i, %i, 1; setp.lt.u32 %p, %i, %n; @%p bra again;
{finish} ret; }}"""
_CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
_TILE = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
_TILES = 1024  # where they start in shared memory, after the mbarriers


class Runs(NamedTuple):
    short: Tape
    long: Tape
    scale: float
    """The published time, in differences between the two."""


class _Pattern(NamedTuple):
    setup: str
    turn: str
    finish: str
    blocks: int
    threads: int
    turn_bytes: int
    """That all blocks bring into shared memory."""
    shared_bytes: int = MAX_SHARED_PER_BLOCK
    cluster: int = 1
    box: tuple[int, int] | None = None
    stages: int = 1


def _runs(gpu: Gpu, pattern: _Pattern) -> Runs:
    text = one_statement_a_line(_KERNEL.format(arch=gpu.arch, **pattern._asdict()))
    shape = (pattern.blocks, 1, 1), (pattern.threads, 1, 1), (pattern.cluster, 1, 1)
    parameters = (bytes(8), bytes(4)), (Relocation(0, 0, 8, "source"), Relocation(1, 0, 4, "turns"))
    bundle = assemble(text, [Launch("pattern", *shape, pattern.shared_bytes, False, False, *parameters)], gpu.arch)

    def run(turns: int) -> Tape:
        machine, size = Machine(gpu, trace=True, sources={}), max(1, pattern.turn_bytes) * pattern.stages * (turns + 1)
        source = machine.add_buffer("source", np.zeros(size, np.uint8), Access.READ_ONLY)
        if box := pattern.box:
            encoded = tensor_map.encode(source, "float32", (box[0], size // (4 * box[0])), (4 * box[0],), box)
            source = machine.add_buffer(
                "map", np.frombuffer(bytearray(encoded), np.uint8), Access.READ_ONLY | Access.NEW
            )
        machine.enqueue(bundle, {"source": source, "turns": turns})
        findings = machine.run()
        assert not machine.stopped, findings
        return tape_of(machine)

    turns = 4 * pattern.stages
    published_turns = VOLUME / pattern.turn_bytes if pattern.turn_bytes else 1
    return Runs(run(turns), run(3 * turns), published_turns / (2 * turns))


def _wait(barrier: str, parity: str, label: str = "wait") -> str:
    return f"{label}: mbarrier.try_wait.parity.shared.b64 %p, [{barrier}], {parity}; @!%p bra {label};"


def async_copy(gpu: Gpu, blocks: int, stages: int, threads: int, size: int) -> Runs:
    """Each thread keeps `stages` copies of `size` bytes in flight. A turn of the grid skips `stages` - 1 stretches."""
    grid = blocks * gpu.sms
    setup = f"mad.lo.u32 %r0, %block, {threads}, %t; mad.wide.u32 %a, %r0, {size}, %a; mad.lo.u32 %s, %t, {size}, %s;"
    turn = f"""cp.async.wait_group {stages - 1}; rem.u32 %r1, %i, {stages}; mad.lo.u32 %r1, %r1, {threads * size}, %s;
        cp.async.{"cg" if size == 16 else "ca"}.shared.global [%r1], [%a], {size}; cp.async.commit_group;
        add.u64 %a, %a, {stages * grid * threads * size};"""
    sizes = grid * threads * size, stages * threads * size
    return _runs(gpu, _Pattern(setup, turn, "cp.async.wait_all;", grid, threads, *sizes, stages=stages))


def tensor_copy(gpu: Gpu, stages: int, rows: int) -> Runs:
    """One thread an SM keeps `stages` tiles of `rows` x 128 floats in flight."""
    tile = 512 * rows
    load = f"""mad.lo.u32 %r3, %r1, {tile}, %s; @%first mbarrier.arrive.expect_tx.shared.b64 _, [%r2], {tile};
        @%first {_TILE} [%r3+{_TILES}], [%a, {{0, %r0}}], [%r2]; add.u32 %r0, %r0, {rows * gpu.sms};"""
    slots = [f"mov.u32 %r1, {stage}; add.u32 %r2, %s, {8 * stage};" for stage in range(stages)]
    setup = "".join(f"{slot} @%first mbarrier.init.shared.b64 [%r2], 1;" for slot in slots)
    setup += f"fence.mbarrier_init.release.cluster; bar.sync 0; mul.lo.u32 %r0, %block, {rows};"
    parity = f"div.u32 %r4, %i, {stages}; and.b32 %r4, %r4, 1;"
    turn = f"""rem.u32 %r1, %i, {stages}; mad.lo.u32 %r2, %r1, 8, %s; {parity} {_wait("%r2", "%r4")}
        bar.warp.sync -1; {load}"""
    finish = parity + "".join(slot + _wait("%r2", "%r4", f"last{i}") for i, slot in enumerate(slots))
    setup += "".join(slot + load for slot in slots)
    return _runs(gpu, _Pattern(setup, turn, finish, gpu.sms, 32, tile * gpu.sms, box=(128, rows), stages=stages))


def multicast(gpu: Gpu, multicast: int, cluster: int, columns: int, rows: int) -> Runs:
    """Four warps each load a tile, and the cluster meets. Its blocks all want the same tiles."""
    tile, warps = 4 * columns * rows, 4
    setup = f"""shr.u32 %r1, %t, 5; mad.lo.u32 %r2, %r1, 8, %s; mad.lo.u32 %r3, %r1, {tile}, %s; and.b32 %r5, %t, 31;
        setp.eq.u32 %first, %r5, 0; @%first mbarrier.init.shared.b64 [%r2], 1; fence.mbarrier_init.release.cluster;
        mov.u32 %r0, %clusterid.x; mad.lo.u32 %r0, %r0, {warps}, %r1; mul.lo.u32 %r0, %r0, {rows};
        mov.u32 %r6, %cluster_ctarank; mad.lo.u32 %r5, %r6, {multicast}, %r5; mov.b16 %mask, {(1 << cluster) - 1};
        {_CLUSTER_SYNC}"""
    copy = f"{_TILE}{'.multicast::cluster' * multicast} [%r3+{_TILES}], [%a, {{0, %r0}}], [%r2]{', %mask' * multicast}"
    turn = f"""@%first mbarrier.arrive.expect_tx.shared.b64 _, [%r2], {tile}; setp.eq.u32 %p, %r5, 0; @%p {copy};
        and.b32 %r4, %i, 1; {_wait("%r2", "%r4")} add.u32 %r0, %r0, {warps * rows * gpu.sms}; {_CLUSTER_SYNC}"""
    sizes = gpu.sms, 32 * warps, warps * tile * gpu.sms
    return _runs(gpu, _Pattern(setup, turn, "", *sizes, cluster=cluster, box=(columns, rows)))


def tensor_mma(gpu: Gpu, a: str, group: int, m: int, n: int, depth: int) -> Runs:
    """One thread issues `depth` BF16 MMAs and commits them, and its warp waits for that."""
    pair, descriptor = f"cta_group::{group}", 1 << 4 | 1 << 7 | 1 << 10 | n >> 3 << 17 | m >> 4 << 24
    setup = f"""@%first mbarrier.init.shared.b64 [%s], 1; fence.mbarrier_init.release.cluster; setp.lt.u32 %p, %t, 32;
        @%p tcgen05.alloc.{pair}.sync.aligned.shared::cta.b32 [%s+8], 512; {_CLUSTER_SYNC} ld.shared.u32 %r0, [%s+8];
        add.u32 %r1, %s, {_TILES}; shr.u32 %r1, %r1, 4; or.b32 %r1, %r1, {8 << 16}; mov.b64 %d0, {{%r1, 0x4010}};
        mov.b16 %mask, {(1 << group) - 1}; shr.u32 %r2, %t, 5; shfl.sync.idx.b32 %r2, %r2, 0, 31, -1;
        or.b32 %r2, %r2, %block;"""
    left = "%d0" if a == "shared" else "[%r0+256]"
    mmas = "".join(
        f"tcgen05.mma.{pair}.kind::f16 [%r0], {left}, %d0, {descriptor}, {int(i > 0)};" for i in range(depth)
    )
    turn = f"""setp.ne.u32 %p, %r2, 0; @%p bra idle; elect.sync _|%p, -1; @!%p bra issued; {mmas}
        tcgen05.commit.{pair}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%s], %mask;
        issued: and.b32 %r4, %i, 1; {_wait("%s", "%r4")} bar.warp.sync -1; idle:"""
    finish = f"{_CLUSTER_SYNC} setp.lt.u32 %p, %t, 32; @%p tcgen05.dealloc.{pair}.sync.aligned.b32 %r0, 512;"
    return _runs(gpu, _Pattern(setup, turn, finish, group, 128, 0, cluster=group))


FAMILIES: dict[str, Callable[..., Runs]] = {
    each.__name__: each for each in (async_copy, tensor_copy, multicast, tensor_mma)
}
