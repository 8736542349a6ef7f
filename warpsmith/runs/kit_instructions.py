"""A kernel that executes every form of arithmetic on edge values, and what the emulator makes of it."""

import re
from collections.abc import Sequence

import numpy as np

from warpsmith.bundle.assembler import assemble, refused_lines
from warpsmith.bundle.format import Bundle, Launch, Relocation
from warpsmith.device.conformance import OPERAND_BYTES, Expected
from warpsmith.emulator import _core
from warpsmith.emulator.builder import canonical
from warpsmith.emulator.machine import Machine
from warpsmith.emulator.ptx import type_bits
from warpsmith.hardware import Gpu

_BLOCK = 32
_PARTIAL = re.compile(r"mapa|fns|bf[ei]\..64")  # the manual defines these for small operands only
_HEAD = """.version 9.1
.target {arch}
.address_size 64
.visible .entry forms(.param .u64 source, .param .u64 target) {{ .reg .b64 %a, %b, %out, %d<5>; .reg .b32 %t, %r<5>; \
.reg .b16 %h<5>; .reg .b8 %c<5>; .reg .pred %p<5>; ld.param.u64 %a, [source]; ld.param.u64 %b, [target]; \
mov.u32 %t, %ctaid.x; mov.u32 %r0, %tid.x; mad.lo.u32 %t, %t, 32, %r0; mad.wide.u32 %a, %t, 32, %a; \
mad.wide.u32 %b, %t, 8, %b; {loads}
"""
_REGISTERS = {1: "%p", 8: "%c", 16: "%h", 32: "%r", 64: "%d"}
_WIDEN = {
    1: "selp.b64 %out, 1, 0, %p4;",
    8: "cvt.u64.u8 %out, %c4;",
    16: "cvt.u64.u16 %out, %h4;",
    32: "cvt.u64.u32 %out, %r4;",
    64: "mov.b64 %out, %d4;",
}


def instruction_check(gpu: Gpu, threads: int = 256) -> tuple[Bundle, Expected]:
    """It leaves out the forms that ptxas refuses for this GPU, and those that the emulator has only for its own use."""
    forms = [form for form in _core.alu_forms() if len(form[1]) == 1 and 0 < len(form[2]) <= 4]
    forms = [form for form in forms if not _PARTIAL.match(form[0])]
    forms += [(name.replace(".f32", ".ftz.f32", 1), *rest) for name, *rest in forms if "f" in rest[1]]
    forms = list({canonical(form[0]): form for form in forms}.values())
    while refused := refused_lines(text := _text(gpu.arch, forms, threads), gpu.arch):
        forms = [form for line, form in enumerate(forms, _HEAD.count("\n") + 1) if line not in refused]
    parameters = (bytes(8),) * 2, (Relocation(0, 0, 8, "source"), Relocation(1, 0, 8, "target"))
    launch = Launch("forms", (threads // _BLOCK, 1, 1), (_BLOCK, 1, 1), (1, 1, 1), 0, False, False, *parameters)
    bundle, machine = assemble(text, [launch], gpu.arch), Machine(gpu, sources={})
    operands, results = _operands(threads), np.zeros((len(forms), threads), np.uint64)
    buffers = {"source": operands, "target": results}
    machine.enqueue(
        bundle, {name: machine.add_buffer(name, data.view(np.uint8).ravel()) for name, data in buffers.items()}
    )
    findings = machine.run()
    assert not findings, findings
    return bundle, Expected([form[0] for form in forms], [_result_type(form[0]) for form in forms], operands, results)


def _types(name: str) -> list[str]:
    return [part for part in name.split(".") if type_bits(part) or re.fullmatch(r"u?e\dm\dx2", part)]


def _result_type(name: str) -> str:
    return "pred" if name.startswith(("setp", "testp")) else _types(name)[0]


def _bits(name: str, letter: str, place: int) -> int:
    """Of an operand's register. The result's place is -1."""
    if letter != "w":
        return {"p": 1, "f": 32}.get(letter, 64)
    own = _types(name)[0 if place < 0 else -1]
    if (name.startswith(("shl", "shr")) and place == 1) or ("wide" in name and place in (-1, 2)):
        return 32
    return 8 if own == "e2m1x2" else min(32, max(16, type_bits(own) or 16))


def _text(arch: str, forms: Sequence[Sequence[str]], threads: int) -> str:
    """Each form has a line."""
    loads = " ".join(
        f"ld.global.u64 %d{i}, [%a+{8 * i}]; cvt.u32.u64 %r{i}, %d{i}; cvt.u16.u64 %h{i}, %d{i}; "
        f"cvt.u8.u64 %c{i}, %d{i}; setp.lt.s32 %p{i}, %r{i}, 0;"
        for i in range(OPERAND_BYTES // 8)
    )
    lines = []
    for index, (name, result, sources) in enumerate(forms):
        bits = _bits(name, result, -1)
        operands = ", ".join(f"{_REGISTERS[_bits(name, letter, i)]}{i}" for i, letter in enumerate(sources))
        store = f"st.global.u64 [%b+{8 * threads * index}], %out;"
        lines.append(f"{name} {_REGISTERS[bits]}4, {operands}; {_WIDEN[bits]} {store}\n")
    return _HEAD.format(arch=arch, loads=loads) + "".join(lines) + "ret; }\n"


def _operands(threads: int) -> np.ndarray:
    """Each thread's are of one sort: the edges of a floating-point type, its ordinary values, or integers."""
    rng, sorts = np.random.default_rng(0), []
    for dtype in (np.float16, np.float32, np.float64):
        info, count = np.finfo(dtype), threads * OPERAND_BYTES // np.dtype(dtype).itemsize
        edges = [
            0,
            info.smallest_subnormal,
            info.tiny,
            0.5,
            1,
            1.5,
            2.5,
            448,
            2.0**31,
            2.0**63,
            info.max,
            np.inf,
            np.nan,
        ]
        with np.errstate(over="ignore"):
            sorts.append((rng.choice(np.array(edges), count) * rng.choice([-1, 1], count)).astype(dtype))
        sorts.append((4 * rng.standard_normal(count)).astype(dtype))
    sorts += [rng.integers(-2, 70, threads * 4), rng.integers(256, size=threads * OPERAND_BYTES, dtype=np.uint8)]
    table = np.stack([each.view(np.uint64).reshape(threads, -1) for each in sorts])
    return table[np.arange(threads) % len(sorts), np.arange(threads)]
