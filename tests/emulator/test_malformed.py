"""No PTX or bundle crashes the process or leaves its buffers. `make test-sanitized` runs this under ASan and UBSan."""

import random
import re
from collections import Counter
from functools import partial

import fuzzers
import pytest
from fuzzers import CORPUS
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RANK_SUM, ROW_NORM
from support.ptx import run, wrap

from warpsmith.emulator import ptx


@pytest.mark.parametrize(
    ("fuzzer", "tries", "at_least"),
    [
        (fuzzers.parser, 1000, {"refused": 100, "lowered": 100}),
        (fuzzers.bundle_reader, 2000, {"refused": 1000, "clean": 100}),
        (fuzzers.executor, 2500, {"clean": 100, "unsafe": 100, "incomplete": 100}),
        (fuzzers.core, 2500, {"ran": 1000}),
        (partial(fuzzers.real_kernel, names=(ROW_NORM, RANK_SUM)), 40, {"fail": 10}),
    ],
    ids=fuzzers.FUZZERS,
)
def test_seeded_fuzzing(fuzzer, tries, at_least):
    assert Counter(fuzzer(random.Random(seed)) for seed in range(tries)) >= Counter(at_least)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.sampled_from(CORPUS),
    st.lists(st.sampled_from([" ", "\t", "\n", "\r\n", " /* ret; */ ", " // trap;\n"]), min_size=1),
)
def test_spacing_and_comments_change_nothing(entry, gaps):
    def instructions(body):
        return [(each.opcode, each.operands, each.guard) for each in ptx.parse(wrap("@@").replace("@@", body)).entries["kernel0"].instructions]  # fmt: skip

    gap = iter(gaps * 500)
    assert instructions(re.sub(r"(?<=[,;]) ", lambda _: next(gap), entry[0])) == instructions(entry[0])


@pytest.mark.parametrize("literal", ["0x1F", "037", "0b11111", "31U", "-4294967265"])
def test_integer_literals(literal):
    assert run(f"st.global.u32 [%mine], {literal};").a[0] == 31


@pytest.mark.parametrize(
    ("before", "piece", "after"),
    [
        ("", "a", '"'), (".reg .b32", " ", ""), (".shared .", "a", "!;"), (".shared .b8 a", "[999999999]", ";"),
        ("ld.u32 %t, [a", " ", "!]; !"), ("", "{", ""), ("} .entry ", "a", ";"), ("} .entry a", " ", ";"), ("", "/*", ""),
    ],
)  # fmt: skip
def test_a_long_run_of_one_piece_is_refused(before, piece, after):
    """In quadratic time, each of these would take hours."""
    with pytest.raises(ptx.PtxError):
        ptx.parse(".entry kernel0 { " + before + piece * 1_000_000 + after)
