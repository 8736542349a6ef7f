"""Each fuzzer makes one bad input from a random generator, and says what became of it. An exception is a fault."""

import contextlib
import io
import json
import re
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
from corpus import CORPUS, NUMBERS, SIZE, TOKEN, damaged, guarded_buffers
from support import RANK_SUM, ROW_NORM
from support.core import Core
from support.ptx import bundle, wrap

from warpsmith.bundle.format import Bundle, BundleError
from warpsmith.emulator import _core, ptx
from warpsmith.emulator.findings import verdict_of
from warpsmith.emulator.launches import load_program
from warpsmith.emulator.machine import Access, Machine
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.gates import check_resources, run_gates
from warpsmith.evaluators.timing.estimate import estimate
from warpsmith.evaluators.timing.tape import Untimeable, tape_of
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

GPU = GPUS["gb300"]
PIECES = [
    *'{}[]();,.|@!%+-<>"=: \n\0é',
    "/*",
    "*/",
    "//",
    "0f",
    "0d",
    "0x",
    "9" * 30,
    ".reg",
    ".align",
    ".v4",
    ".b8",
    ".entry",
    ".func",
    ".const",
    ".local",
]
JSON_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    1.5,
    1 << 70,
    float("nan"),
    float("inf"),
    "",
    "a",
    "\ud800",
    [],
    {},
    [[]],
    [1, 1, 1],
    {"a": 1},
]


def parser(rng):
    """The parser and the lowering. A long run of one piece shows a pattern that backtracks."""
    tokens = TOKEN.findall(wrap(rng.choice(CORPUS)[0]))
    for _ in range(rng.randint(1, 4)):
        at, choice = rng.randrange(len(tokens) + 1), rng.random()
        source = tokens if choice < 0.3 else TOKEN.findall(rng.choice(CORPUS)[0]) if choice < 0.6 else PIECES
        start = rng.randrange(len(source) + 1)
        piece = "".join(source[start : start + rng.randint(0, 4)])
        tokens[at : at + rng.randint(0, 3)] = [piece * (30_000 // (len(piece) + 1) if rng.random() < 0.02 else 1)]
    try:
        assert load_program.__wrapped__("".join(tokens), "kernel0").operations[-1].op == _core.Op.Exit
    except ptx.PtxError:
        return "refused"
    return "lowered"


def bundle_reader(rng):
    """Damage to the zip, or a whole zip around damaged JSON. What is accepted must be safe to use."""
    data = bundle("st.global.u32 [%mine], %t;").to_bytes()
    if rng.random() < 0.5:
        for _ in range(rng.randint(1, 4)):
            at = rng.choice([rng.randrange(len(data)), rng.randrange(40), len(data) - rng.randrange(1, 200)])
            data = (
                data[:at]
                + rng.choice([rng.randbytes(1), b"\xff" * 4, b"\0"])
                + data[at + rng.choice([0, 1, 1, 1, 4]) :]
            )
    else:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members["bundle.json"] = json.dumps(damaged_json(json.loads(members["bundle.json"]), rng))
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", rng.choice([0, 8] * 20 + [12, 14])) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        data = bytearray(buffer.getvalue())
        data[rng.randrange(len(data))] ^= rng.random() < 0.3
    try:
        read = Bundle.from_bytes(bytes(data))
        assert Bundle.from_bytes(read.to_bytes()).fingerprint() == read.fingerprint()
        check_resources(GPU, read)
        machine = Machine(GPU, budget=20_000, sources={})
        machine.enqueue(read, {name: machine.add_buffer(name, np.zeros(SIZE, np.uint8)) for name in "ab"})
        return verdict_of(machine.run())
    except BundleError:
        return "refused"


def damaged_json(value, rng):
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.1:
        return rng.choice(rng.choice([JSON_VALUES, NUMBERS]))
    key = rng.choice([*value, "launches"] if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1 and (isinstance(value, list) or key in value):
        del value[key]
    else:
        value[key] = damaged_json(value.get(key) if isinstance(value, dict) else value[key], rng)
    return value


def executor(rng):
    """Damaged kernels in sequence and on several ranks, then the timing model on the trace of those that are clean."""
    ranks = rng.choice([1, 1, 1, 2])
    machine = Machine(GPU, ranks, budget=20_000, trace=True, schedule_seed=rng.randrange(3), sources={})
    with guarded_buffers(rng) as (a, b):
        symbols = {
            "a": machine.add_buffer("a", a, rng.choice([Access.READ_WRITE, Access.UNWRITTEN])),
            "b": machine.add_buffer("b", b),
        }
        machine.add_multicast("both", list(symbols.values()), SIZE)
        for number in range(rng.choice([1, 1, 2, 3])):
            body, shape = rng.choice(CORPUS)
            whole = bundle(body, **shape)
            other = rng.choice(
                [
                    {},
                    {},
                    {"pdl": True},
                    {"block": (rng.randint(1, 130), 1, 1)},
                    {"grid": (2, 2, 1), "cluster": (2, 1, 1)},
                ]
            )
            launches = (replace(whole.launches[0], **other),)
            try:
                machine.enqueue(
                    replace(whole, ptx=wrap(damaged(body, rng)), launches=launches), symbols, number % ranks
                )
            except BundleError:
                return "refused"
        verdict = verdict_of(machine.run())
    if verdict == "clean":
        with contextlib.suppress(Untimeable):
            assert estimate(GPU, tape_of(machine)).us > 0
    return verdict


def core(rng):
    """Below the lowering, so that the core's own validation is all that stands in the way."""
    body, shape = rng.choice(CORPUS)
    operations = load_program(wrap(body), "kernel0").operations
    kernel, victim = _core.Kernel(NUMBERS, [], [], b"", 256, 0, 16), rng.choice(operations)
    changes = {
        "op": rng.choice(list(_core.Op)),
        "form": rng.randrange(40),
        "flags": rng.getrandbits(16),
        "width": rng.randrange(9),
        "space": rng.choice(list(_core.Space)),
        "scope": rng.choice(list(_core.Scope)),
        "count": rng.randrange(9),
        "offset": rng.choice([*NUMBERS, -1, 2**63 - 1, -(2**63)]),
        "target": rng.choice(NUMBERS),
    }
    for position, operation in enumerate(operations):
        operation = (
            replace(operation, **dict(rng.sample(list(changes.items()), 2))) if operation is victim else operation
        )
        results, sources, guard = (
            [w % 256 if w >= 0 else ~(~w % len(NUMBERS)) for w in words]
            for words in (operation.results, operation.sources, operation.guard)
        )
        kernel.append(
            operation.op,
            results,
            sources,
            guard,
            operation.form,
            operation.flags,
            operation.space,
            operation.scope,
            operation.width,
            operation.count,
            operation.offset,
            operation.target,
            position,
        )
    with guarded_buffers(rng) as buffers, contextlib.suppress(ValueError):
        core = Core(trace=True)
        core.run(kernel, shape.get("threads", 32), b"".join(map(core.add_buffer, buffers)), 4096, 20_000, traced=True)
        return "ran"
    return "refused"


@cache
def compiled(name):
    with Evaluator(target := find_target(name), Options(GPU, workers=1)) as evaluator:
        case = min(
            (case for case in target.contract.cases if case.quick and case.timed), key=target.contract.moved_bytes
        )
        return target.contract, case, evaluator.bundle(target.candidate(), case), target.candidate()


def real_kernel(rng, names=(ROW_NORM, RANK_SUM, "attn_res", "kda_decode", "projection", "mla_decode", "moe_experts")):
    """The compiler's own PTX with a few lines damaged, through all the gates."""
    contract, case, whole, candidate = compiled(str(rng.choice(names)))
    lines = whole.ptx.split("\n")
    for at in rng.sample([at for at, line in enumerate(lines) if re.match(r"\s+[@a-z].*;", line)], rng.randint(1, 2)):
        lines[at] = damaged(lines[at], rng)
    return run_gates(contract, case, GPU, replace(whole, ptx="\n".join(lines)), candidate, 0).outcome


FUZZERS = {each.__name__: each for each in (parser, bundle_reader, executor, core, real_kernel)}
