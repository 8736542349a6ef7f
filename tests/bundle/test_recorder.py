"""Pins the private interfaces of the DSL that the recorder uses, and the rules for launchers."""

import struct

import pytest

from warpsmith.bundle.compiler import Compiler, Installation, Limits, Request
from warpsmith.bundle.format import Bundle
from warpsmith.errors import CandidateError

SOURCE = """
import cutlass, cutlass.cute as cute
from cuda.bindings.driver import CUstream

@cute.kernel
def scale(x: cute.Tensor, y: cute.Pointer, factor: cutlass.Float32):
    staged = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Float32, cute.make_layout(100))
    row = cute.arch.block_idx()[0]
    staged[row] = x[row, 0] * factor
    cute.make_tensor(y, cute.make_layout(4))[row] = staged[0]

@cute.jit
def launch(y, x, stride, cfg: cutlass.Constexpr, stream):
    tensor = cute.make_tensor(x + 8, cute.make_layout((4, 2), stride=(cutlass.Int32(stride), 1)))
    scale(tensor, y, 2.0).launch(grid=(cfg.rows, 3, 1), block=(32, 2, 1), stream=stream)
    scale(tensor, y, 5.0).launch(grid=(4, 1, 1), block=(32, 2, 1), cluster=(2, 1, 1), stream=stream, use_pdl=True)
"""


@pytest.fixture(scope="module")
def build():
    compiler = Compiler(Installation(), Limits())
    buffers = {"x": "float32", "y": "float32"}
    yield lambda source: compiler.compile(Request(source, "sm_103a", buffers, {"stride": "int"}, {"rows": 4}))
    compiler.close()


def test_launches_and_relocations(build):
    bundle = build(SOURCE)
    shapes = [(each.grid, each.block, each.cluster, each.shared_bytes, each.pdl) for each in bundle.launches]
    assert shapes == [((4, 3, 1), (32, 2, 1), (1, 1, 1), 400, False), ((4, 1, 1), (32, 2, 1), (2, 1, 1), 400, True)]
    tensor, y, factor = bundle.launches[1].bind({"x": 0x7F00_0000_1000, "y": 0x5000, "stride": 160}).parameters
    assert struct.unpack_from("Qi", tensor) == (0x7F00_0000_1000 + 32, 160)
    assert struct.unpack("Qf", y + factor) == (0x5000, 5.0)
    assert bundle.cubin.startswith(b"\x7fELF") and bundle.resources["kernel0"].registers > 0
    assert '"kernel.py"' in bundle.ptx and "/tmp" not in bundle.ptx


def test_a_carveout_is_recorded_and_stored(build):
    asked = build(SOURCE.replace("use_pdl=True", "use_pdl=True, preferred_smem_carveout=100"))
    assert [each.carveout_percent for each in Bundle.from_bytes(asked.to_bytes()).launches] == [None, 100]
    assert asked.fingerprint() != build(SOURCE).fingerprint()


def test_the_fingerprint_follows_the_code_and_not_its_text(build):
    original = build(SOURCE)
    assert build(SOURCE).to_bytes() == original.to_bytes()
    assert build("# a comment\n" + SOURCE.replace("scale", "renamed")).fingerprint() == original.fingerprint()
    assert build(SOURCE.replace("5.0", "6.0")).fingerprint() != original.fingerprint()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "    scale(tensor, y, 2.0)",
            "    if stride > 5:\n        scale(tensor, y, 2.0)",
            "branches or loops on a run-time value",
        ),
        ("cfg.rows", "cutlass.Int32(x.toint())", "not on an address"),
        ("3, 1), block=(32, 2, 1)", "3, 1), block=(cutlass.Int32(stride), 2, 1)", "only the grid and the arguments"),
        ("y, 2.0", "y, tensor[0, 0]", "reads or writes a buffer"),
        ("y, 2.0", "y, cute.math.exp(cutlass.Float32(stride))", "do that in the kernel"),
        ("stream=stream)", "stream=CUstream(5))", "stream"),
        ("grid=(4, 1, 1)", "grid=(3, 1, 1)", "cluster"),
        ("def launch(y, x, stride,", "def launch(y, x, strides,", "did you mean 'stride'"),
        ("def launch(", "def other(", "must define `launch`"),
        ("x[row, 0]", "x[row, missing]", "kernel.py:9"),
    ],
)
def test_a_launcher_that_breaks_a_rule(build, old, new, message):
    with pytest.raises(CandidateError, match=message):
        build(SOURCE.replace(old, new))
