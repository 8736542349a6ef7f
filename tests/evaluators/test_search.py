"""Kernels that are right for a contract's listed cases, and wrong somewhere in its domain."""

import shutil

import pytest
from support import PAGED_SUM, WAIT, cli, edited, row_norm

from warpsmith.evaluators import feedback
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

STALE = ("for part in range(used)", "for part in range(MOST_PAGES)")
BUILT_IN_SCALE = ("load(scale, 1)[0]", "0.37")
PAGE_ID = "load(table + row * pages + page, 1)[0]"
SELECT = "Float32(cutlass.select_(seen, value, 0.0))"
STORE = "    store(out + row * WIDTH"


@pytest.fixture(scope="module")
def paged(_isolated):
    with Evaluator(find_target(str(PAGED_SUM)), Options(GPUS["gb300"])) as opened:
        yield opened


@pytest.fixture(scope="module")
def undeclared(_isolated, tmp_path_factory):
    folder = shutil.copytree(PAGED_SUM, tmp_path_factory.mktemp("undeclared") / "paged_sum")
    contract = folder / "contract.py"
    contract.write_text(contract.read_text().replace("def domain(", "def unused(").replace("settled_", ""))
    with Evaluator(find_target(str(folder)), Options(GPUS["gb300"])) as opened:
        yield opened


def test_the_right_kernel_passes_and_nothing_is_undeclared(paged):
    verdict = paged.evaluate(edited(PAGED_SUM), full=True)
    assert (verdict.verdict, verdict.undeclared, verdict.unreached) == ("pass", [], [])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (STALE, "out["),
        (BUILT_IN_SCALE, "out["),
        ((f"Int64({PAGE_ID})", PAGE_ID), ""),
        ((f"Int64({PAGE_ID})", f"Int64(cutlass.Uint16({PAGE_ID}))"), "out["),
        ((SELECT, "value * Float32(seen)"), "is nan"),
        ((SELECT, "Float32(cutlass.select_((value * value < 1e30) & (value != 1.5), value, 0.0))"), "out["),
        (("row * pages", "row * 6"), ""),
        (("for page in range(used)", "for page in range(cutlass.min(used, 15))"), "out["),
        (("used = (length + PAGE - 1) // PAGE", "used = cutlass.max(length - 1, 0) // PAGE + (length != 1)"), "out["),
        (("result * load", "result * (length / Float32(length)) * load"), "is nan"),
        (("cache + Int64", "cute.make_ptr(Float32, cache.toint() & -32, cache.memspace) + Int64"), ""),
    ],
    ids=[
        "stale scratch",
        "a built-in scale",
        "an offset in 32 bits",
        "a page in 16 bits",
        "a product with zero",
        "the end found by its noise",
        "a built-in table width",
        "a capped loop",
        "the least length",
        "an empty request",
        "an address taken for aligned",
    ],
)
def test_a_mistake_that_the_listed_cases_miss_fails(paged, edit, message):
    wrong = edited(PAGED_SUM, edit)
    assert paged.evaluate(wrong).verdict == "pass"
    verdict = paged.evaluate(wrong, full=True)
    assert (verdict.verdict, verdict.gates["compile"]) == ("fail", "pass")
    assert message in verdict.failure.problem and "in call" in feedback.describe(verdict)


def test_a_write_between_the_slots_of_a_sparse_cache_is_found(paged):
    stray = "    if load(table + row * pages, 1)[0] > 1000:\n"
    stray += "        store(cache + (500 * PAGE + row) * WIDTH + thread, result)\n"
    failure = paged.evaluate(edited(PAGED_SUM, (STORE, stray + STORE)), full=True).failure
    assert failure.gate == "sync" and "belongs to no row or slot" in failure.problem


@pytest.mark.parametrize(
    ("early", "verdict"),
    [
        ("first = load(table + row * pages, 1)[0] + cutlass.Int32(load(cache + thread, 1)[0])", "pass"),
        ("first = load(lengths + row, 1)[0]", "fail"),
        (
            "first = row\n    store(cache + (row * WIDTH + thread), load(cache + (row * WIDTH + thread), 1) * 1.0001)",
            "fail",
        ),
    ],
    ids=["settled buffers are read", "an input is read", "a settled state is written"],
)
def test_before_the_wait(paged, early, verdict):
    used = f"    {early}\n    if first == -12345:\n        cute.arch.sync_warp()\n"
    result = paged.evaluate(edited(PAGED_SUM, (WAIT, used + WAIT)))
    assert result.verdict == verdict and (verdict == "pass" or "before the PDL wait" in result.failure.problem)


def test_a_contract_with_no_domain_works_and_is_told_what_it_lacks(undeclared):
    verdict, _ = cli("evaluate", undeclared.target.folder, "--full", "--estimate", "--gpu", "gb300")
    assert verdict["verdict"] == "pass"
    told = "\n".join(verdict["undeclared"])
    assert all(word in told for word in ("no domain()", "scalar pages", "of table", "of lengths", "scale is 0.37"))


@pytest.mark.parametrize("edit", [STALE, BUILT_IN_SCALE], ids=["stale scratch", "a built-in scale"])
def test_it_gains_what_its_roles_imply(undeclared, edit):
    assert undeclared.evaluate(edited(PAGED_SUM, edit)).verdict == "pass"
    assert undeclared.evaluate(edited(PAGED_SUM, edit), full=True).gates["numerics"] == "fail"


def test_a_constant_of_such_a_contract_stays_so_a_kernel_may_keep_it_in_scratch(evaluator):
    memo = """    kept = load(memo + row, 1)[0]
    cute.arch.sync_threads()
    if kept == 0:
        kept = load(weight, 1)[0]
        if thread == 0:
            store(memo + row, kept)
    scales = scales * (kept / load(weight, 1)[0])
"""
    assert evaluator.evaluate(row_norm((WAIT, WAIT + memo)), full=True).verdict == "pass"
