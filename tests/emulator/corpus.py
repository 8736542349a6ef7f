"""Small kernels that between them reach most of the core, and random damage to them."""

import contextlib
import re

import numpy as np
from test_known_faults import ALLOCATE, COMMIT, FREE, INIT, MMA, ONE_LAUNCH, build

from warpsmith.emulator import tensor_map

TOKEN = re.compile(r"%?\w[\w:]*|.|\n")
SIZE, GUARD = 8192, 4096
NUMBERS = [
    0,
    1,
    2,
    3,
    7,
    8,
    16,
    31,
    32,
    33,
    64,
    255,
    256,
    512,
    1024,
    1040,
    4096,
    5104,
    0xFFFF,
    1 << 16,
    1 << 21,
    1 << 24,
    2 << 24 | 1024,
    1 << 31,
    0xFFFFFFFF,
]
# %b + 4096 holds a tensor map of %a.
EXOTIC = [
    f"""{INIT.format(1)} bar.sync 0; add.u64 %d0, %b, 4096; @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s], 1024;
@%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%s+1024], [%d0, {{0, 1}}], [%s], 1;
@%first cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%d0, {{8, 3}}], [%s+1024]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""",
    f"""{INIT.format(1)} {ALLOCATE} {MMA} @%first tcgen05.cp.cta_group::1.32x128b.warpx4 [%r9+16], %d7;
@%first tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%r9], %d7, %d7, 0x8821400, [%r9+16], [%r9+20], 1;
@%first tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 [%r9], %d7, %d7, 0x8020480, [%r9+16], [%r9+20], 1;
mov.u32 %r0, 0; @%first tcgen05.mma.cta_group::1.kind::tf32 [%r9], [%r9+24], %d7, 0x8030910, {{%r0, %r0, %r0, %r0}}, %first, 2; {COMMIT}
tcgen05.st.sync.aligned.16x32bx2.x2.b32 [%r9], 4, {{%t, %t}}; tcgen05.ld.sync.aligned.16x128b.x1.b32 {{%r0, %r1}}, [%r9]; {FREE}""",
    """mad.lo.u32 %r5, %t, 16, %s; stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%r5], {%t, %t}; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%r5];
mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32 {%r4, %r5, %r6, %r7}, {%r0, %r1, %r2, %r3}, {%r0, %r1}, {%t, %t, %t, %t};
L: atom.add.u32 %r4, [%a], 1; shfl.sync.up.b32 %r5|%p0, %r4, 1, 0, -1; redux.sync.min.s32 %r6, %r5, -1; setp.lt.u32 %p0, %r6, 64; @%p0 bra L;""",
    f"""{INIT.format(1)} bar.sync 0; st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%s+64], {{%t, 2}}, [%s];
red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32 [%s+64], %t, [%s]; cp.async.cg.shared.global [%s+128], [%a], 16, 4;
mov.u64 %d1, 0x30000000000; multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v2.bf16x2 {{%r0, %r1}}, [%d1+8]; multimem.st.global.f32 [%d1], %r0;""",
]
CORPUS = [(build(body, False), shape) for body, shape, _ in ONE_LAUNCH.values() if shape.get("blocks", 1) < 5]
CORPUS += [(body, {}) for body in EXOTIC] * 6


@contextlib.contextmanager
def guarded_buffers(rng):
    memory = np.full(2 * SIZE + 3 * GUARD, 0x5A, np.uint8)
    a, b = memory[GUARD : GUARD + SIZE], memory[2 * GUARD + SIZE : -GUARD]
    a[:] = b[:] = 0
    b[4096:4224] = list(tensor_map.encode(1 << 40, "float32", (64, 32), (256,), (32, 8), 128))
    for _ in range(rng.choice([0, 0, 1, 3])):
        b[4096 + rng.randrange(64)] ^= 1 << rng.randrange(8)
    yield a, b
    a[:] = b[:] = 0x5A
    assert (memory == 0x5A).all()


def damaged(body, rng):
    tokens = TOKEN.findall(body)
    numbers, registers = ([i for i, token in enumerate(tokens) if test(token[0])] for test in (str.isdigit, "%".__eq__))
    for _ in range(rng.randint(1, 3)):
        choice = rng.random()
        if choice < 0.6 and numbers:
            at = rng.choice(numbers)
            flipped = int(tokens[at], 0) ^ 1 << rng.randrange(32) if re.fullmatch(r"[1-9]\d*|0x\w+", tokens[at]) else 0
            tokens[at] = str(rng.choice([flipped, rng.choice(NUMBERS)]))
        elif choice < 0.85 and registers:
            tokens[rng.choice(registers)] = tokens[rng.choice(registers)]
        else:
            tokens[rng.randrange(len(tokens))] = rng.choice([*tokens, ""])
    return "".join(tokens)
