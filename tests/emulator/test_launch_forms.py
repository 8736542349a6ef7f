"""What Emulator.launch and Emulator.launch_ptx take, several streams, and several threads."""

import re

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32
from cutlass.cute.runtime import from_dlpack, make_ptr

import warpsmith


@cute.kernel
def scale_kernel(x: cute.Tensor, y: cute.Tensor, factor: Float32, waits: Constexpr):
    if cutlass.const_expr(waits):
        cute.arch.griddepcontrol_wait()
    i = cute.arch.block_idx()[0] * 32 + cute.arch.thread_idx()[0]
    if i < cute.size(x):
        y[i] = x[i] * factor


def start(x, y, factor, stream=None, pdl=False, waits=False):
    streams = {} if stream is None else {"stream": stream}
    grid = (cute.ceil_div(cute.size(x), 32), 1, 1)
    scale_kernel(x, y, factor, waits).launch(grid=grid, block=(32, 1, 1), use_pdl=pdl, **streams)


@cute.jit
def no_stream(x, y, factor: Float32 = 3.0):
    start(x, y, factor)


@cute.jit
def stream_first(stream: CUstream, x, y, *, factor: Float32):
    start(x, y, factor, stream)


@cute.jit
def starred(*tensors):
    start(*tensors, 3.0)


@cute.jit
def pointers(x: cute.Pointer, y: cute.Pointer, size: Int32, stream):
    start(cute.make_tensor(x, cute.make_layout(size)), cute.make_tensor(y, cute.make_layout(size)), 3.0, stream)


@cute.jit
def under_pdl(x, y, waits: Constexpr, stream):
    start(x, y, 3.0, stream, True, waits)


def pointer(tensor):
    return make_ptr(Float32, tensor.data_ptr(), cute.AddressSpace.gmem)


FORMS = {
    "no stream": lambda gpu, x, y: gpu.launch(no_stream, x, y),
    "keywords": lambda gpu, x, y: gpu.launch(stream_first, CUstream(7), x, y=y, factor=3.0),
    "*args": lambda gpu, x, y: gpu.launch(starred, x, y),
    "dynamic layouts": lambda gpu, x, y: gpu.launch(no_stream, *(from_dlpack(t).mark_layout_dynamic() for t in (x, y))),
    "pointers": lambda gpu, x, y: gpu.launch(pointers, pointer(x), pointer(y), 70),
}


@pytest.mark.parametrize("form", FORMS)
def test_whatever_cute_compile_takes(form):
    gpu, x, y = warpsmith.Emulator(), torch.randn(70), torch.zeros(70)
    FORMS[form](gpu, x, y)
    assert str(gpu.run()) == "clean" and torch.equal(y, 3 * x)


def test_a_pointer_keeps_the_bounds_of_its_tensor():
    gpu, x, y = warpsmith.Emulator(), torch.randn(70), torch.zeros(70)
    gpu.launch(pointers, pointer(x), pointer(y), 71)
    assert [finding.kind for finding in gpu.run().findings] == ["out_of_bounds"]


@pytest.mark.parametrize(("waits", "kinds"), [(True, set()), (False, {"pdl_race"})])
def test_a_pdl_launch_must_wait_even_when_it_is_alone(waits, kinds):
    gpu = warpsmith.Emulator()
    gpu.launch(under_pdl, torch.randn(32), torch.zeros(32), waits)
    assert {finding.kind for finding in gpu.run().findings} == kinds


# As nvcc writes it: a device function, a variable in global memory, and a call of printf.
AXPY = """
.version 8.0
.target sm_90
.address_size 64
.extern .func (.param .b32 status) vprintf(.param .b64 format, .param .b64 values);
.global .align 1 .b8 text[6] = {37, 48, 51, 100, 10};
.func (.param .b32 result) product(.param .b32 a, .param .b32 b) {
  .reg .f32 %f<3>;
  ld.param.f32 %f0, [a]; ld.param.f32 %f1, [b]; mul.rn.f32 %f2, %f0, %f1; st.param.f32 [result], %f2; ret;
}
.visible .entry axpy(.param .u64 px, .param .u64 py, .param .f32 pa, .param .s32 pn) {
  .local .align 8 .b8 stack[8];
  .reg .pred %p; .reg .f32 %f<4>; .reg .b32 %r<4>; .reg .b64 %d<4>;
  ld.param.u64 %d0, [px]; ld.param.u64 %d1, [py]; ld.param.f32 %f0, [pa]; ld.param.s32 %r0, [pn];
  mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ntid.x; mov.u32 %r3, %tid.x; mad.lo.u32 %r1, %r1, %r2, %r3;
  setp.ge.s32 %p, %r1, %r0; @%p bra BEYOND;
  mad.wide.u32 %d0, %r1, 4, %d0; mad.wide.u32 %d1, %r1, 4, %d1; ld.global.f32 %f1, [%d0];
  { .param .b32 a, b, result; st.param.f32 [a], %f0; st.param.f32 [b], %f1;
    call.uni (result), product, (a, b); ld.param.f32 %f1, [result]; }
  ld.global.f32 %f2, [%d1]; add.rn.f32 %f3, %f1, %f2;
  st.global.f32 [%d1], %f3;
  ret;
BEYOND:
  setp.ne.s32 %p, %r1, %r0; @%p ret;
  st.local.u32 [stack], %r1; cvta.local.u64 %d2, stack; cvta.global.u64 %d3, text;
  { .param .b64 format, values; .param .b32 status; st.param.b64 [format], %d3; st.param.b64 [values], %d2;
    call.uni (status), vprintf, (format, values); }
  ret;
}
"""


def test_ptx_from_another_compiler(capsys):
    gpu, x, y = warpsmith.Emulator("sm_90a"), torch.randn(70), torch.ones(70)
    gpu.launch_ptx(AXPY, x, y, 2.5, 70, grid=2, block=64)
    assert str(gpu.run()) == "clean" and torch.equal(y, 2.5 * x + 1)
    assert capsys.readouterr().out == "070\n"


@pytest.mark.parametrize(
    ("text", "arguments", "options", "message"),
    [
        (AXPY, (None, None, 1.0), {}, "takes 4 arguments"),
        (AXPY, (None, None, 1.0, 1 << 40), {}, "does not fit the parameter pn"),
        (AXPY, (None, None, 1.0, 1), {"entry": "axpi"}, "axpy"),
        (AXPY.replace("mul.rn", "mull.rn"), (), {}, "ptxas refused"),
    ],
    ids=["too few", "too large", "no such kernel", "not PTX"],
)
def test_a_bad_launch_of_ptx_is_refused(text, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        warpsmith.Emulator().launch_ptx(text, *arguments, grid=1, block=32, **options)


def test_an_unknown_instruction_is_named():
    gpu = warpsmith.Emulator()
    gpu.launch_ptx(AXPY.replace("BEYOND:", "BEYOND: stacksave.u32 %r2;"), None, None, 1.0, 0, grid=1, block=32)
    report = gpu.run()
    assert report.verdict == "incomplete" and "stacksave.u32" in str(report)


@pytest.mark.parametrize("ordered", [True, False])
def test_two_streams_need_an_event(ordered):
    gpu, x, y, z = warpsmith.Emulator(), torch.randn(64), torch.zeros(64), torch.zeros(64)
    gpu.launch_ptx(AXPY, x, y, 2.0, 64, grid=1, block=64, stream=1)
    if ordered:
        gpu.wait_stream(2, 1)
    gpu.launch_ptx(AXPY, y, z, 2.0, 64, grid=1, block=64, stream=2)
    report = gpu.run()
    if ordered:
        assert str(report) == "clean" and torch.equal(z, 4 * x)
    else:
        assert "on different streams" in str(report) and "st.global.f32 [%d1], %f3;" in str(report)


@pytest.mark.parametrize("shift", [0, 1 << 20])
def test_several_threads_find_what_one_does(shift):
    """Long enough for the threads to start. With a shift, late blocks read what other late blocks write."""
    reports, size = [], 1 << 21
    for threads in (1, 3):
        gpu, x = warpsmith.Emulator(), torch.ones(size + shift)
        gpu.launch_ptx(AXPY, x[shift:], x, 2.0, size, grid=size // 256, block=256)
        reports.append(gpu.run(threads=threads))
        assert shift or torch.equal(x, torch.full_like(x, 3.0))
    assert [report.verdict for report in reports] == ["unsafe" if shift else "clean"] * 2
    assert reports[0].instructions == reports[1].instructions > 1 << 20


def test_a_long_launch_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("warpsmith.emulator.progress._QUIET_S", 0)
    gpu, x = warpsmith.Emulator(), torch.ones(1 << 22)
    gpu.launch_ptx(AXPY, x, x, 2.0, len(x), grid=len(x) // 256, block=256)
    assert gpu.run(threads=1).verdict == "clean"
    assert re.fullmatch(r"warpsmith: axpy: \d+% of 16384 blocks after \d+ s\n", capsys.readouterr().err)
