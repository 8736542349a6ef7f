"""No PTX crashes the process or leaves its buffers. `make test-sanitized` runs this under ASan and UBSan.

WARPSMITH_FUZZ multiplies the number of tries.
"""

import contextlib
import os
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ptx import bundle, run, wrap
from test_known_faults import ALLOCATE, COMMIT, FREE, INIT, MMA, ONE_LAUNCH, build

from warpsmith.bundle.format import BundleError
from warpsmith.emulator import _core, ptx, tensor_map
from warpsmith.emulator.findings import verdict_of
from warpsmith.emulator.machine import Access, Machine, load_program
from warpsmith.hardware import GPUS

EFFORT = int(os.environ.get("WARPSMITH_FUZZ", "1"))
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200 * EFFORT)
SIZE, GUARD = 8192, 4096
NUMBERS = [0, 1, 2, 3, 7, 8, 16, 31, 32, 33, 64, 255, 256, 512, 1024, 1040, 4096, 5104, 0xFFFF, 1 << 16, 1 << 21, 1 << 24, 2 << 24 | 1024, 1 << 31, 0xFFFFFFFF]  # fmt: skip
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
    tokens = re.findall(r"%?\w[\w:]*|.|\n", body)
    numbers, registers = ([i for i, token in enumerate(tokens) if test(token[0])] for test in (str.isdigit, "%".__eq__))
    for _ in range(rng.randint(1, 3)):
        choice = rng.random()
        if choice < 0.6 and numbers:
            at = rng.choice(numbers)
            flipped = int(tokens[at], 0) ^ 1 << rng.randrange(32) if re.fullmatch(r"[1-9]\d*|0x\w+", tokens[at]) else 0
            tokens[at] = str(rng.choice([flipped, rng.choice(NUMBERS)]))
        elif choice < 0.85:
            tokens[rng.choice(registers)] = tokens[rng.choice(registers)]
        else:
            tokens[rng.randrange(len(tokens))] = rng.choice([*tokens, ""])
    return "".join(tokens)


def test_damaged_kernels_get_a_verdict():
    rng, verdicts = random.Random(0), Counter()
    for _ in range(2500 * EFFORT):
        body, shape = rng.choice(CORPUS)
        machine = Machine(GPUS["gb300"], budget=20_000, trace=True, schedule_seed=rng.randrange(3), sources={})
        with guarded_buffers(rng) as (a, b):
            symbols = {"a": machine.add_buffer("a", a, rng.choice([Access.READ_WRITE, Access.UNWRITTEN])), "b": machine.add_buffer("b", b)}  # fmt: skip
            machine.add_multicast("both", list(symbols.values()), SIZE)
            with contextlib.suppress(BundleError):
                machine.enqueue(replace(bundle(body, **shape), ptx=wrap(damaged(body, rng))), symbols)
                verdicts[verdict_of(machine.run())] += 1
    assert min(verdicts[each] for each in ("clean", "unsafe", "incomplete")) > 100


def test_the_core_refuses_or_survives_any_fields():
    """Below the lowering, so that the core's own validation is all that stands in the way."""
    rng, ran = random.Random(0), 0
    for _ in range(2500 * EFFORT):
        body, shape = rng.choice(CORPUS)
        steps = load_program(wrap(body), "kernel0").steps
        kernel, victim = _core.Kernel(NUMBERS, [], b"", 256, 0, 16), rng.choice(steps)
        changes = {
            "op": rng.choice(list(_core.Op)), "form": rng.randrange(40), "flags": rng.getrandbits(16), "width": rng.randrange(9),
            "space": rng.choice(list(_core.Space)), "scope": rng.choice(list(_core.Scope)), "count": rng.randrange(9),
            "offset": rng.choice([*NUMBERS, -1, 2**63 - 1, -(2**63)]), "target": rng.choice(NUMBERS),
        }  # fmt: skip
        for position, step in enumerate(steps):
            step = replace(step, **dict(rng.sample(list(changes.items()), 2))) if step is victim else step
            results, sources, guard = ([w % 256 if w >= 0 else ~(~w % len(NUMBERS)) for w in words] for words in (step.results, step.sources, step.guard))  # fmt: skip
            kernel.append(step.op, results, sources, guard, step.form, step.flags, step.space, step.scope, step.width, step.count, step.offset, step.target, position)  # fmt: skip
        core = _core.Machine(1, 4, 0, 0, 20_000, True)
        with guarded_buffers(rng) as buffers, contextlib.suppress(ValueError):
            parameters = b"".join(core.add_buffer(each, 0).to_bytes(8, "little") for each in buffers)
            core.add_launch(
                0, kernel, (1, 1, 1), (shape.get("threads", 32), 1, 1), (1, 1, 1), 4096, False, True, 1, parameters
            )
            core.run()
            ran += 1
    assert ran > 1000


@SEEDED
@given(st.sampled_from(CORPUS), st.data())
def test_any_edit_of_the_text_is_refused_or_lowered(entry, data):
    text = wrap(entry[0])
    at, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 8))
    text = (
        text[:at]
        + data.draw(st.text(max_size=8) | st.text('{}[]();,.|@!%+-<>"/*: \n09xf', max_size=8))
        + text[at + length :]
    )
    try:
        assert load_program(text, "kernel0").steps[-1].op == _core.Op.Exit
    except (ptx.PtxError, ValueError) as error:
        assert str(error)


@SEEDED
@given(
    st.sampled_from(CORPUS),
    st.lists(st.sampled_from([" ", "\t", "\n", "\r\n", " /* ret; */ ", " // trap;\n"]), min_size=1),
)
def test_spacing_and_comments_change_nothing(entry, gaps):
    def instructions(body):
        return [(each.opcode, each.operands, each.guard) for each in ptx.parse(wrap("@@").replace("@@", body)).entries["kernel0"].instructions]  # fmt: skip

    gap = iter(gaps * 500)
    assert instructions(re.sub(r"(?<=[,;]) ", lambda _: next(gap), entry[0])) == instructions(entry[0])


@pytest.mark.parametrize("literal", ["0x1F", "037", "0b11111", "31U", "-4294967265"])
def test_integer_literals(literal):
    assert run(f"st.global.u32 [%mine], {literal};").a[0] == 31
