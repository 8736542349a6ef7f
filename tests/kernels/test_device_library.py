"""The parts of the device library that no kernel's verdict would show clearly."""

import inspect
import re
import runpy
from pathlib import Path

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Int32, Int64
from cutlass.pipeline import PipelineUserType, make_pipeline_state

import warpsmith
from warpsmith.agent.library_outline import HELPERS, MOST_CHARACTERS, outline
from warpsmith.kernels import helpers, tcgen05, tcgen05_fp8
from warpsmith.kernels.pipeline import advanced
from warpsmith.kernels.reduction import Group, barrier_sum
from warpsmith.kernels.tensors import at, view
from warpsmith.sources import named_in
from warpsmith.targets.library import INSTALLED, device_library, installed_device_code
from warpsmith.targets.target import built_in_targets

PAGE = Path(__file__).parents[2] / "docs/device-library.md"


@cute.kernel
def in_one_block(body: cutlass.Constexpr, out: cute.Tensor):
    body(out)


@cute.jit
def launch(body: cutlass.Constexpr, threads: cutlass.Constexpr, out: cute.Tensor, stream):
    in_one_block(body, out).launch(grid=(1, 1, 1), block=(threads, 1, 1), stream=stream)


def run(body, out, threads=1):
    gpu = warpsmith.Emulator()
    gpu.launch(launch, body, threads, out)
    return gpu.run()


def results(body, count):
    report = run(body, out := torch.zeros(count, dtype=torch.int64))
    assert report.verdict == "clean", report
    return out.tolist()


def fields(value, **ranges):
    """Each field is (its first bit, its last). No other bit may be set."""
    masks = {name: (2 << last) - (1 << first) for name, (first, last) in ranges.items()}
    assert not value & ~sum(masks.values())
    return {name: (value & mask) >> ranges[name][0] for name, mask in masks.items()}


def test_shared_memory_descriptors_have_the_bits_of_the_ptx_manual():
    forms = [(1024, True), (128, False), (0, False)]

    def body(out):
        start = cutlass.memory.SmemAllocator().allocate_array(cutlass.Uint8, 4096, byte_alignment=1024) + 2048
        out[0] = Int64(start.toint())
        for i, form in enumerate(forms):
            out[1 + i] = tcgen05.smem_descriptor(start, *form)

    address, *descriptors = results(body, 4)
    for descriptor, (group_bytes, swizzled) in zip(descriptors, forms, strict=True):
        found = fields(descriptor, start=(0, 13), leading=(16, 29), stride=(32, 45), fixed=(46, 48), swizzle=(61, 63))
        start = (address & 0x3FFFF) >> 4
        assert found == {"start": start, "leading": 1, "stride": group_bytes >> 4, "fixed": 1, "swizzle": 2 * swizzled}


def test_instruction_descriptors_have_the_bits_of_the_ptx_manual():
    def body(out):
        for byte in range(4):
            out[byte] = Int64(tcgen05.fp4_fp8_descriptor(byte))

    layout = {"b_byte": (4, 5), "a": (7, 9), "b": (10, 12), "n": (17, 22), "e8m0": (23, 23), "m": (27, 28)}
    e2m1, e4m3 = 5, 0
    for byte, descriptor in enumerate(results(body, 4)):
        expected = {"a_byte": byte, "b_byte": byte, "a": e2m1, "b": e4m3, "m": 128 >> 7, "n": 8 >> 3, "e8m0": 1}
        assert fields(descriptor, a_byte=(29, 30), **layout) == expected


def test_dense_instruction_descriptors_have_the_bits_of_the_ptx_manual():
    forms = [(16, False), (96, True)]

    def body(out):
        for i, form in enumerate(forms):
            out[i] = Int64(tcgen05_fp8.instruction_descriptor(*form))

    layout = {"sum": (4, 5), "a": (7, 9), "b": (10, 12), "transposed": (15, 16), "n": (17, 22), "m": (24, 28)}
    f32, e4m3 = 1, 0
    for descriptor, (columns, transposed) in zip(results(body, 2), forms, strict=True):
        expected = {"sum": f32, "a": e4m3, "b": e4m3, "transposed": 3 * transposed, "n": columns >> 3, "m": 128 >> 4}
        assert fields(descriptor, **layout) == expected


def test_a_ring_advances_as_the_dsl_advances_it():
    def body(out):
        ours, theirs = (make_pipeline_state(PipelineUserType.Producer, 3) for _ in range(2))
        for step in range(7):
            for i, state in enumerate((ours, theirs)):
                out[7 * i + step] = Int64(100 * state.count + 10 * state.index + state.phase)
            ours = advanced(ours)
            theirs.advance()

    assert results(body, 14) == [1, 111, 221, 300, 410, 520, 601] * 2


def test_an_offset_by_a_run_time_stride_passes_32_bits():
    def body(out):
        slot = cute.arch.thread_idx()[0] + Int32(70_000)
        tensor = view(out.iterator, (1 << 17, 3, 5), Int64(cute.arch.block_dim()[0]) << 20)
        out[0] = (at(tensor, slot, 2, 4).toint() - out.iterator.toint()) // 8

    assert results(body, 1) == [(70_000 << 20) + 2 * 5 + 4]


def test_a_race_inside_a_stage_is_shown_at_the_lines_that_call_it():
    def body(out):
        sParts = cutlass.memory.SmemAllocator().allocate_array(cutlass.Float32, 2, byte_alignment=16)
        thread = cute.arch.thread_idx()[0]
        first = barrier_sum(out[thread], sParts, Group(1, 2, thread // 32))
        out[thread] = barrier_sum(first, sParts, Group(1, 2, thread // 32))

    [race, *_] = run(body, torch.ones(64), threads=64).findings
    line = inspect.getsourcelines(body)[1] + 3
    assert race.kind == "race" and sorted(race.locations) == [(__file__, line), (__file__, line + 1)]


def test_only_targets_that_chain_others_import_their_kernels():
    importers = {
        name
        for name, source in installed_device_code().items()
        if any(".targets." in each for each in named_in(source))
    }
    chains = "kda_layer", "mla_layer", "kda_block", "draft_attention"
    assert importers == {f"warpsmith.models.kimi_k3.targets.{name}.kernel" for name in chains}


def test_the_library_needs_only_the_stable_names_of_the_helpers():
    """A stored run has its own helpers, beside today's other modules."""
    prefix = f"{helpers.__name__}."
    names = [name for module in device_library() for name in named_in(installed_device_code()[module])]
    used = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    assert used and used <= set(helpers.__all__)


@pytest.mark.parametrize("target", built_in_targets(), ids=lambda target: target.name)
def test_the_model_is_shown_every_module_and_the_helpers_functions(target):
    kernel = target.candidate().kernel
    modules = INSTALLED.holding(kernel).device
    shown = outline(modules, kernel)
    assert len(shown) <= MOST_CHARACTERS and all(f"{name}: " in shown for name in modules)
    assert "  load(pointer: Pointer, count: int) -> TensorSSA  `count` consecutive" in shown
    imported = modules.keys() & set(named_in(kernel))
    detailed = {name for name in modules if re.search(rf"(?m)^{name}: .*\n  ", shown)}
    assert max(imported, key=lambda name: len(modules[name])) in detailed and detailed <= {HELPERS, *imported}


def test_the_manual_lists_every_function():
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \|(.*)", PAGE.read_text()))
    for file in device_library().values():
        names = re.findall(r"(?m)^(?:def|class) ([a-zA-Z]\w*)", file.read_text())
        assert not [name for name in names if f"`{name}`" not in rows[file.stem]], file.stem


def test_the_manuals_example_prints_what_it_says(tmp_path, capsys):
    code, printed = re.findall(r"(?s)```(?:python|text)\n(.*?)```", PAGE.read_text())[:2]
    (script := tmp_path / "example.py").write_text(code)
    runpy.run_path(str(script))
    assert capsys.readouterr().out == printed
