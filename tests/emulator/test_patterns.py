"""The race check judges whole runs of lanes at once. A count of who touches each byte must agree with it."""

import random
from collections import defaultdict

import numpy as np
import pytest
from support.ptx import Bench

THREADS, STEPS = 64, 4
FORMS = {2: ("u16", "%h0"), 4: ("u32", "%r5"), 8: ("v2.u32", "{%r5, %r6}"), 16: ("v4.u32", "{%r5, %r6, %r7, %r8}")}
IDLE = 0xFFFFFFFF


def kernel(space, steps):
    """Step n is on line n + 2. %b holds each thread's offset for each step, or IDLE; a barrier stands before the third."""
    base = "mov.u64 %d1, %a;" if space == "global" else "cvt.u64.u32 %d1, %s;"
    lines = [
        f"{base} mad.wide.u32 %d0, %t, 4, %b; "
        + "".join(f"st.shared.v4.u32 [%r1+{1024 * i}], {{0, 0, 0, 0}};" for i in range(4)).join(
            ["mad.lo.u32 %r1, %t, 16, %s;", " bar.sync 0;"]
        )
    ]
    for number, (writes, width) in enumerate(steps):
        kind, values = FORMS[width]
        access = f"st.{space}.{kind} [%d2], {values}" if writes else f"ld.{space}.{kind} {values}, [%d2]"
        lines.append(
            f"{'bar.sync 0;' * (number == 2)} ld.global.u32 %r0, [%d0+{4 * THREADS * number}]; setp.ne.u32 %p0, %r0, {IDLE};"
            f"mad.lo.u32 %r5, %t, 0x10001, {0x1000100 * (number + 1)}; cvt.u16.u32 %h0, %r5; mov.u32 %r6, %r5; mov.u32 %r7, %r5; mov.u32 %r8, %r5;"
            f"cvt.u64.u32 %d2, %r0; add.u64 %d2, %d2, %d1; @%p0 {access};"
        )
    return "\n".join(lines)


def elements(rng, writes):
    """Of one warp's lanes: runs at a pitch, perhaps shared, swizzled, partly idle or with one lane astray."""
    lane, run = np.arange(32), rng.choice([1, 2, 4, 8, 32])
    shared = 1 if writes else rng.choice([1, 1, 2, 4])
    chosen = lane // shared % rng.choice([32] if writes else [4, 32])
    chosen = chosen // run * (run + rng.choice([0, 0, 1, run])) + (chosen % run ^ rng.choice([0, 0, run // 2]))
    if rng.random() < 0.2:
        chosen[rng.randrange(32)] = rng.randrange(64)
    return np.where(lane < rng.choice([32, 32, rng.randint(1, 32)]), chosen, -1)


def racing_lines(steps, offsets):
    touches = defaultdict(list)
    for number, (writes, width) in enumerate(steps):
        for thread, offset in enumerate(offsets[number]):
            for byte in range(offset, offset + width) if offset != IDLE else ():
                touches[number // 2, byte].append((thread, writes, number + 2))
    return {
        (min(line, other_line), max(line, other_line))
        for each in touches.values()
        for thread, writes, line in each
        for other, _, other_line in each
        if writes and thread != other
    }


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize("seed", range(4))
def test_a_race_is_found_just_where_two_threads_share_a_byte(space, seed):
    rng, racy = random.Random(seed), 0
    steps = [(number % 2 == seed % 2 or seed == number, rng.choice(list(FORMS))) for number in range(STEPS)]
    for trial in range(150):
        offsets = np.zeros((STEPS, THREADS), np.int64)
        for number, (writes, width) in enumerate(steps):
            for warp in range(2):
                chosen, start = elements(rng, writes), 16 * rng.choice([0, 60, rng.randrange(190), rng.randrange(190)])
                offsets[number, 32 * warp :][:32] = np.where(chosen < 0, IDLE, start + width * chosen)
            if number % 2 and width <= steps[number - 1][1] and rng.random() < 0.6:  # each thread's own bytes again
                offsets[number] = offsets[number - 1]
        bench = Bench(schedule_seed=trial % 3)
        bench.b[: offsets.size] = offsets.flatten()
        found = {
            (first, second) for _, first, second in bench.launch(kernel(space, steps), threads=THREADS).run().errors
        }
        expected = racing_lines(steps, offsets)
        # A write replaces a byte's history, so of three racing accesses one pair may go unreported.
        assert found <= expected and {first // 2 for first, _ in found} == {first // 2 for first, _ in expected}, trial
        racy += bool(expected)
    assert 0 < racy < 150
