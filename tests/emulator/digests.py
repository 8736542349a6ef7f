"""Prints a digest of all that the core makes of fixed inputs, so that `diff` can compare two builds of it.

python tests/emulator/digests.py [KERNELS], with tests/ on the path. It needs neither torch nor the CuTe compiler.
"""

import hashlib
import random
import sys
from dataclasses import replace

import numpy as np
from corpus import CORPUS, SIZE, damaged, guarded_buffers
from support.core import Core
from support.ptx import Bench, await_phase, bundle, wrap
from test_known_faults import ALLOCATE, COMMIT, FREE, INIT, MMA
from warpsmith.emulator._core import Op, Scope, Space, Special

from warpsmith.bundle.format import BundleError
from warpsmith.emulator import _core
from warpsmith.emulator.builder import find_form
from warpsmith.emulator.machine import Access, Machine
from warpsmith.hardware import GPUS

THREADS = 1024


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def edges(dtype):
    """Zeros, subnormals, ties, the ends of the integer types, infinities, and NaNs of every kind."""
    info, bits = np.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    with np.errstate(over="ignore"):
        finite = np.array([0, info.smallest_subnormal, 1, 2.5, 2.0**31, 2.0**63, 2.0**64, info.max], dtype).view(bits)
    infinity = np.array([np.inf], dtype).view(bits)
    positive = np.concatenate([finite, infinity, infinity, infinity + 1, infinity + 2 + (1 << info.nmant - 1)])
    return np.concatenate([positive, positive | 1 << info.bits - 1])


def operand_sets():
    """Each has eight words for each thread: the edges of one floating-point type, or random bits."""
    rng = np.random.default_rng(0)
    pools = [edges(np.float16), edges(np.float32), edges(np.float64)]
    sets = [rng.choice(pool, THREADS * 32 // pool.itemsize).view(np.uint8) for pool in pools]
    return [*sets, rng.integers(256, size=THREADS * 32, dtype=np.uint8)]


def run_one(sets, op, result_words, sources, **fields):
    """Each thread loads its words into registers 2 to 9, executes the operation, and stores over the second half."""
    kernel, address = _core.Kernel([32, 0], [], [], b"", 16, 0, 0), [0, 1]

    def emit(op, results, sources, form=0, space=Space["global"], scope=Scope.weak, width=4, count=1, offset=0):
        kernel.append(op, list(results), list(sources), [], form, 0, space, scope, width, count, offset, 0, 0)

    emit(Op.Load, address, [~1, ~1], space=Space.param, count=2)
    emit(Op.Special, [14], [], form=Special["tid.x"].value)
    emit(Op.Alu, [0], [14, ~0, 0], form=find_form("mad.lo.u32")[0].number)
    emit(Op.Load, range(2, 10), address, count=8)
    emit(op, range(10, 10 + result_words), sources, **fields)
    emit(Op.Store, [], [*address, *range(10, 14)], count=4, offset=16)
    emit(Op.Exit, [], [])
    core, buffers = Core(), [each.copy() for each in sets]
    for each in buffers:
        core.run(kernel, THREADS, core.add_buffer(each))
    assert not core.machine.findings
    return hashlib.sha256(np.concatenate(buffers)).hexdigest()[:16]


def forms():
    def words(letters):
        return sum(1 + (letter in "lFd") for letter in letters)

    sets = operand_sets()
    for form, (name, results, sources) in enumerate(_core.alu_forms()):
        yield name, run_one(sets, Op.Alu, words(results), range(2, 2 + words(sources)), form=form)
    for form, (name, width, operands) in enumerate(_core.atomic_forms()):
        size = 1 + (width == 8)
        sources = [0, 1, *range(4, 4 + size * operands)]
        yield f"atom.{name}", run_one(sets, Op.Atomic, size, sources, form=form, width=width, scope=Scope.gpu)


def whole_warp_arithmetic():
    four, load = "{%r0, %r1, %r2, %r3}", "mad.wide.u32 %d0, %t, 32, %a; ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%d0];"
    shapes = (
        "k16.row.col.f32.f16.f16",
        "k16.row.col.f32.bf16.bf16",
        "k8.row.col.f32.tf32.tf32",
        "k32.row.col.f32.e4m3.e5m2",
    )
    bodies = {
        f"mma.m16n8{shape}": f"mma.sync.aligned.m16n8{shape}.f32 {four}, {four}, {{%r2, %r1}}, {four};"
        for shape in shapes
    }
    bodies["redux.f32"] = "redux.sync.min.f32 %r0, %r0, -1; redux.sync.max.f32 %r1, %r1, -1;"
    bodies["tcgen05.mma"] = f"""mov.u32 %r20, %r0; {INIT.format(1)} {ALLOCATE} st.shared.u32 [%smine+1024], %r20;
fence.proxy.async; bar.sync 0; {MMA} {COMMIT} {await_phase("%s", 0)}
tcgen05.ld.sync.aligned.16x256b.x1.b32 {four}, [%r9]; tcgen05.wait::ld.sync.aligned; {FREE}"""
    # Mostly finite, since one NaN hides a whole row's sums.
    moderate = np.random.default_rng(0).normal(size=THREADS * 16).astype(np.float16).view(np.uint8)
    for name, body in bodies.items():
        outputs = []
        for values in (*operand_sets(), moderate):
            bench = Bench(words=THREADS * 8)
            bench.a[:] = values.view(np.uint32)
            assert not bench.launch(f"{load} {body} st.global.v4.u32 [%d0+16], {four};").run().errors
            outputs.append(bench.a.tobytes())
        yield name, digest(outputs)


def kernels(seed):
    """The findings, memory, instruction count and coverage of a few launches, some of them damaged."""
    rng = random.Random(seed)
    ranks = rng.choice([1, 1, 2])
    machine = Machine(GPUS["gb300"], ranks, budget=20_000, trace=True, schedule_seed=rng.randrange(4), sources={})
    with guarded_buffers(rng) as (a, b):
        access = rng.choice([Access.READ_WRITE, Access.UNWRITTEN, Access.PRODUCED])
        symbols = {"a": machine.add_buffer("a", a, access), "b": machine.add_buffer("b", b)}
        machine.add_multicast("both", list(symbols.values()), SIZE)
        for number in range(rng.choice([1, 1, 2, 3])):
            body, shape = rng.choice(CORPUS)
            whole = bundle(body, **shape)
            others = [{}, {"pdl": True}, {"block": (70, 1, 1)}, {"grid": (2, 2, 1), "cluster": (2, 1, 1)}]
            launches = (replace(whole.launches[0], **rng.choice(others)),)
            text = wrap(damaged(body, rng) if rng.random() < 0.5 else body)
            try:
                machine.enqueue(replace(whole, ptx=text, launches=launches), symbols, number % ranks)
            except BundleError:
                return "refused"
        parts = [[(f"{each.kind} {each.severity}", str(each)) for each in machine.run()], a.tobytes(), b.tobytes()]
    parts += [machine.reached(index).tobytes() for index in range(len(machine.launches))]
    return digest(parts, machine.instructions, machine.triggers_early)


if __name__ == "__main__":
    for name, value in (*forms(), *whole_warp_arithmetic()):
        print(name, value)
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 500):
        print("kernels", seed, kernels(seed))
