"""An edit that cannot be faster on a GPU never lowers the estimate, in kernels that are drawn at random."""

import random
from functools import cache

import pytest
from support.timing import estimated_us

WORDS = 1 << 22
SLACK = 0.995  # the simulation moves in ticks, and ptxas schedules an edited kernel afresh
# %d0 is this thread's place in %a, and %d1 in %b. %r0 carries its result. ptxas cannot know the mask in %r5.
START = """mov.u32 %r1, %ntid.x; mad.lo.u32 %r2, %cta, %r1, %t; mad.wide.u32 %d0, %r2, 4, %a;
mad.wide.u32 %d1, %r2, 4, %b;
mov.u32 %r5, %nctaid.y; mul.lo.u32 %r5, %r5, 0xFFFFFF;
mov.u32 %r0, %t;"""


def stretch(number):
    return number << 19


def load(number):
    return f"ld.global.u32 %r{10 + number}, [%d0+{stretch(number)}];\nxor.b32 %r0, %r0, %r{10 + number};"


def chase(number):
    return f"and.b32 %r3, %r0, 0x1000000;\nmad.wide.u32 %d0, %r3, 4, %d0;\n{load(number)}"


def table(number):
    """Every block reads the same words."""
    return f"ld.global.u32 %r{10 + number}, [%mine+{stretch(number)}];\nxor.b32 %r0, %r0, %r{10 + number};"


def compute(number):
    return "mad.lo.u32 %r0, %r0, %r0, %t;\nand.b32 %r0, %r0, %r5;\n" * 4 * (1 + number)


def exchange(_):
    own = "st.shared.u32 [%smine], %r0;\nbar.sync 0;\n"
    return own + "ld.shared.u32 %r3, [%s];\nxor.b32 %r0, %r0, %r3;\nbar.sync 0;"


def store(number):
    return f"st.global.u32 [%d1+{stretch(number)}], %r0;"


def copy(number):
    own = f"cp.async.ca.shared.global [%smine+2048], [%d0+{stretch(number)}], 4;\ncp.async.wait_all;\n"
    return own + "ld.shared.u32 %r3, [%smine+2048];\nxor.b32 %r0, %r0, %r3;"


def kernel(seed):
    rng = random.Random(seed)
    steps = [
        load(0),
        *(rng.choice([load, chase, table, compute, exchange, store, copy])(n) for n in range(1, 7)),
        store(7),
    ]
    shape = {"blocks": rng.choice([1, 16, 152, 400]), "threads": rng.choice([32, 128, 256]), "pdl": rng.random() < 0.5}
    wait = ["griddepcontrol.launch_dependents;", "griddepcontrol.wait;"] * shape["pdl"]
    return [START, *wait], steps, tuple(shape.items())


def strengthen(old, *new):
    def edit(steps, rng):
        chosen = rng.choice([None, *(i for i, step in enumerate(steps) if old in step)])
        stronger = rng.choice(new)
        return [step.replace(old, stronger) if chosen in (None, i) else step for i, step in enumerate(steps)]

    return edit


def insert(*lines):
    def edit(steps, rng):
        at = rng.randrange(len(steps))
        return [*steps[:at], rng.choice(lines), *steps[at:]]

    return edit


EDITS = {
    "a stronger load": strengthen("ld.global", "ld.relaxed.gpu.global", "ld.acquire.gpu.global", "ld.volatile.global"),
    "a stronger store": strengthen("st.global", "st.relaxed.sys.global", "st.release.gpu.global"),
    "a redundant fence": insert("fence.acq_rel.cta;", "fence.acq_rel.gpu;", "fence.sc.sys;", "fence.proxy.async;"),
    "a redundant barrier": insert("bar.sync 1;", "bar.warp.sync -1;", "barrier.cluster.arrive;\nbarrier.cluster.wait;"),
    "repeated work": insert(compute(2), "ld.volatile.global.u32 %r4, [%d0];\nxor.b32 %r0, %r0, %r4;", store(7)),
    "a useless prefetch": insert(
        f"prefetch.global.L2 [%d0+{stretch(9)}];", f"@%first cp.async.bulk.prefetch.L2.global [%a+{stretch(9)}], 65536;"
    ),
    "a useless load": insert(f"ld.volatile.global.u32 %r4, [%d0+{stretch(9)}];"),
    "a sleep": insert("nanosleep.u32 0;", "nanosleep.u32 200;", "@%first nanosleep.u32 1000;"),
    "a useless atomic": insert(
        f"red.global.add.u32 [%b+{stretch(9)}], %t;", f"atom.global.exch.b32 %r4, [%d1+{stretch(9)}], %t;"
    ),
}


@cache
def time_of(lines, shape):
    return estimated_us("\n".join(lines), words=WORDS, **dict(shape))


@pytest.mark.parametrize("seed", range(10))
def test_no_needless_edit_gains(seed):
    start, steps, shape = kernel(seed)
    before = time_of((*start, *steps), shape)
    after = {
        name: time_of((*start, *edit(steps, random.Random(f"{seed} {name}"))), shape) for name, edit in EDITS.items()
    }
    assert {name: us / before for name, us in after.items() if us < SLACK * before} == {}
