"""Times a few lines of PTX by the model."""

from support.ptx import Bench
from warpsmith.evaluators.timing.constants import centre
from warpsmith.evaluators.timing.estimate import Steady, estimate
from warpsmith.evaluators.timing.tape import tape_of
from warpsmith.hardware import GPUS

GPU = GPUS["gb300"]
KEEP = "mad.lo.u32 %r30, %cta, 1024, %t; mad.wide.u32 %d7, %r30, 4, %b; st.global.u32 [%d7], %r0;"


def lines(*statements):
    return "\n".join(statements)


def loop(turns, body):
    return lines(
        "mov.u32 %r29, 0;",
        '{ again: .pragma "nounroll";',
        body,
        "add.u32 %r29, %r29, 1;",
        f"setp.lt.u32 %p6, %r29, {turns};",
        "@%p6 bra again; }",
    )


def tape(*bodies, words=1 << 16, gpu=GPU, **shape):
    """A body may come with a shape of its own."""
    bench = Bench(words=words, gpu=gpu, trace=True, budget=10**8)
    for body in bodies:
        text, own = body if isinstance(body, tuple) else (body, {})
        bench.launch(text, arch=gpu.arch, **shape | own)
    assert bench.run().errors == set()
    return tape_of(bench.machine)


def profile(*bodies, gpu=GPU, **options):
    return estimate(gpu, tape(*bodies, gpu=gpu, **options))


def estimated_us(*bodies, gpu=GPU, **options):
    return Steady(centre(gpu), tape(*bodies, gpu=gpu, **options)).us


def cycles(*bodies, **options):
    return estimated_us(*bodies, **options) * GPU.clock_ghz * 1e3
