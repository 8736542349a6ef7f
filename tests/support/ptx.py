"""Runs a few lines of PTX. ptxas checks them first, so that no test passes on PTX that a GPU would refuse."""

from functools import cache

import numpy as np

from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.format import Launch, Relocation
from warpsmith.emulator import tensor_map
from warpsmith.emulator.machine import Access, Machine
from warpsmith.hardware import GPUS

# %a and %b point to the two buffers, and %mine to this thread's word in %a. %t is the thread, %cta the block.
# %s is shared memory; %first holds in thread 0, and %early in warp 0.
_TEMPLATE = """.version 9.1
.target {arch}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry kernel0(.param .u64 pa, .param .u64 pb) {{
  .reg .pred %p<8>, %first, %early; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %cta, %warp, %s, %smine; .reg .b64 %d<8>, %a, %b, %mine;
  ld.param.u64 %a, [pa]; ld.param.u64 %b, [pb];
  mov.u32 %t, %tid.x; mov.u32 %cta, %ctaid.x; shr.u32 %warp, %t, 5; setp.eq.u32 %first, %t, 0;
  setp.eq.u32 %early, %warp, 0; mad.wide.u32 %mine, %t, 4, %a; mov.u32 %s, smem; mad.lo.u32 %smine, %t, 4, %s;
{body}
  ret;
}}
.file 1 "test.ptx"
"""


def wrap(body, arch="sm_103a"):
    """Line n of the body is line n of test.ptx."""
    lines = body.strip("\n").split("\n")
    numbered = "\n".join(f".loc 1 {number} 0\n{line}" for number, line in enumerate(lines, 1))
    return _TEMPLATE.format(arch=arch, body=numbered)


@cache
def bundle(body, threads=32, blocks=1, cluster=1, pdl=False, shared=4096, arch="sm_103a"):
    relocations = (Relocation(0, 0, 8, "a"), Relocation(1, 0, 8, "b"))
    launch = Launch(
        "kernel0", (blocks, 1, 1), (threads, 1, 1), (cluster, 1, 1), shared, pdl, False, (bytes(8),) * 2, relocations
    )
    return assemble(wrap(body, arch), [launch], arch)


class Bench:
    def __init__(self, ranks=1, words=4096, access=Access.READ_WRITE, gpu=GPUS["gb300"], **options):
        self.a, self.b = np.zeros(words, np.uint32), np.zeros(words, np.uint32)
        self.machine = Machine(gpu, ranks, sources={}, **{"budget": 5_000_000, **options})
        self.symbols = {
            "a": self.machine.add_buffer("a", self.a.view(np.uint8), access),
            "b": self.machine.add_buffer("b", self.b.view(np.uint8)),
        }

    def multicast(self, words):
        """Makes %b the multicast address of the first two runs of `words` words in %a."""
        members = [self.symbols["a"], self.symbols["a"] + 4 * words]
        self.symbols["b"] = self.machine.add_multicast("b", members, 4 * words)
        return self

    def tensor_map(self, at, *layout):
        """Puts a tensor map of %a at byte `at` of %b."""
        self.b.view(np.uint8)[at : at + 128] = list(tensor_map.encode(self.symbols["a"], *layout))
        return self

    def launch(self, body, rank=0, **shape):
        self.machine.enqueue(bundle(body, **shape), self.symbols, rank)
        return self

    def run(self):
        self.findings = self.machine.run()
        return self

    @property
    def errors(self):
        """(kind, sorted lines) of all but the advisory findings."""
        return {(f.kind, *sorted(line for _, line in f.locations)) for f in self.findings if f.severity != "advisory"}

    @property
    def advisories(self):
        return {(f.kind, *sorted(line for _, line in f.locations)) for f in self.findings if f.severity == "advisory"}


def await_phase(barrier, parity, order=""):
    return f"{{ W: mbarrier.try_wait.parity{order}.shared.b64 %p7, [{barrier}], {parity}; @!%p7 bra W; }}"


def run(body, **shape):
    return Bench().launch(body, **shape).run()
