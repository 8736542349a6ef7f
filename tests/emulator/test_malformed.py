"""No PTX or bundle crashes the process or leaves its buffers. `make test-sanitized` runs this under ASan and UBSan."""

import random
import re
from collections import Counter
from functools import partial

import fuzzers
import pytest
from corpus import CORPUS
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RANK_SUM, ROW_NORM
from support.ptx import run, wrap

from warpsmith.emulator import _core, ptx
from warpsmith.emulator.launches import load_program

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("fuzzer", "tries", "at_least"),
    [
        (fuzzers.parser, 1000, {"refused": 100, "lowered": 100}),
        (fuzzers.bundle_reader, 2000, {"refused": 1000, "clean": 100}),
        (fuzzers.executor, 2500, {"clean": 101, "unsafe": 101, "incomplete": 101}),
        (fuzzers.core, 2500, {"ran": 1001}),
        (partial(fuzzers.real_kernel, names=(ROW_NORM, RANK_SUM)), 40, {"fail": 10}),
    ],
    ids=fuzzers.FUZZERS,
)
def test_seeded_fuzzing(fuzzer, tries, at_least):
    assert Counter(fuzzer(random.Random(seed)) for seed in range(tries)) >= Counter(at_least)


@SEEDED
@given(st.sampled_from(CORPUS), st.data())
def test_any_edit_of_the_text_is_refused_or_lowered(entry, data):
    """Unlike the parser's fuzzer, with any Unicode and inside tokens."""
    text = wrap(entry[0])
    at, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 8))
    piece = data.draw(st.text(max_size=8) | st.text('{}[]();,.|@!%+-<>"/*: \n09xf', max_size=8))
    try:
        assert load_program(text[:at] + piece + text[at + length :], "kernel0").operations[-1].op == _core.Op.Exit
    except ValueError as error:
        assert str(error)


@SEEDED
@given(
    st.sampled_from(CORPUS),
    st.lists(st.sampled_from([" ", "\t", "\n", "\r\n", " /* ret; */ ", " // trap;\n"]), min_size=1),
)
def test_spacing_and_comments_change_nothing(entry, gaps):
    def instructions(body):
        return [
            (each.opcode, each.operands, each.guard)
            for each in ptx.parse(wrap("@@").replace("@@", body)).entries["kernel0"].instructions
        ]

    gap = iter(gaps * 500)
    assert instructions(re.sub(r"(?<=[,;]) ", lambda _: next(gap), entry[0])) == instructions(entry[0])


@pytest.mark.parametrize("literal", ["0x1F", "037", "0b11111", "31U", "-4294967265"])
def test_integer_literals(literal):
    assert run(f"st.global.u32 [%mine], {literal};").a[0] == 31


@pytest.mark.parametrize(
    ("before", "piece", "after"),
    [
        ("", "a", '"'),
        (".reg .b32", " ", ""),
        (".shared .", "a", "!;"),
        (".shared .b8 a", "[999999999]", ";"),
        ("ld.u32 %t, [a", " ", "!]; !"),
        ("", "{", ""),
        ("} .entry ", "a", ";"),
        ("} .entry a", " ", ";"),
        ("", "/*", ""),
    ],
)
def test_a_long_run_of_one_piece_is_refused(before, piece, after):
    """In quadratic time, each of these would take hours."""
    with pytest.raises(ptx.PtxError):
        ptx.parse(".entry kernel0 { " + before + piece * 1_000_000 + after)
