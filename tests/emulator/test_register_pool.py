"""setmaxnreg, with three warpgroups that start with 168 registers a thread."""

from dataclasses import replace

import pytest
from support.ptx import Bench, bundle, wrap

from warpsmith.bundle.assembler import assemble

BODY = """
setp.lt.u32 %p0, %warp, 4; @%p0 bra PRODUCER;
setmaxnreg.inc.sync.aligned.u32 {consumer}; bra MEET;
PRODUCER: setmaxnreg.dec.sync.aligned.u32 40;
MEET: barrier.sync 0; st.global.u32 [%mine], 1;
"""


def play(consumer, directives):
    text = wrap(BODY.format(consumer=consumer)).replace("pb) {", f"pb) {directives} {{")
    [launch], bench = bundle("").launches, Bench()
    bench.machine.enqueue(assemble(text, [replace(launch, block=(384, 1, 1))], "sm_103a"), bench.symbols)
    return bench.run()


def test_warps_wait_for_the_registers_that_others_give_up():
    bench = play(232, ".maxntid 384 .minnctapersm 1")
    assert bench.findings == [] and bench.a[:384].all()


def test_asking_for_more_than_the_block_has_is_a_deadlock():
    [finding] = play(240, ".maxntid 384 .minnctapersm 1").findings
    assert finding.kind == "deadlock" and "waits for registers" in str(finding) and finding.locations[0][1] == 2


@pytest.mark.parametrize("consumer", [232, 240])
def test_it_does_nothing_where_ptxas_drops_it(consumer):
    bench = play(consumer, "")
    assert bench.findings == [] and bench.a[:384].all()
