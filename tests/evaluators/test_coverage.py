import pytest
from support import PAGED_SUM, cli, edited, line_of
from support.runs import make_run

from warpsmith.evaluators import feedback
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

LAST = "    store(out + row * WIDTH + thread, result * load(scale, 1)[0])\n"
KERNEL = "@cute.kernel\n"


def with_store_if(condition):
    return edited(PAGED_SUM, (LAST, f"{LAST}    if {condition}:\n        store(gPartial, result)\n"))


@pytest.fixture(scope="module")
def paged(_isolated):
    with Evaluator(find_target(str(PAGED_SUM)), Options(GPUS["gb300"])) as opened:
        yield opened


@pytest.mark.parametrize("full", [False, True])
def test_a_new_store_that_no_call_reaches_is_incomplete(paged, full):
    dead = with_store_if("length > 1000")
    verdict, line = paged.evaluate(dead, full=full), line_of("store(gPartial, result)", dead.kernel)
    assert (verdict.verdict, verdict.failure.gate, verdict.unreached) == ("incomplete", "coverage", [line])
    assert f"kernel.py:{line}  store(gPartial, result)" in feedback.describe(verdict) and not verdict.timings


def test_one_that_only_the_full_tier_reaches_is_listed_and_passes(paged):
    rare = with_store_if("length == 0")
    quick, line = paged.evaluate(rare), line_of("store(gPartial, result)", rare.kernel)
    assert (quick.verdict, quick.unreached) == ("pass", [line])
    assert f"no call of the quick tier reached: {line}" in feedback.describe(quick)
    assert paged.evaluate(rare, full=True).unreached == []


def test_a_helper_that_is_reached_elsewhere_does_not_hide_it(paged):
    helper = "def put(pointer, value):\n    store(pointer, value)\n\n\n"
    both = "    put(gPartial, result)\n    if length > 1000:\n        put(out + row * WIDTH + thread, result)\n"
    assert paged.evaluate(edited(PAGED_SUM, (KERNEL, helper + KERNEL), (LAST, LAST + both))).verdict == "incomplete"


def test_only_what_the_base_lacks_counts(paged):
    dead, rare = with_store_if("length > 1000"), with_store_if("length == 0")
    moved = type(dead)("# a new first line\n" + dead.kernel, "")
    assert paged.evaluate(moved, full=True, base=dead).verdict == "pass"
    assert paged.evaluate(dead, full=True, base=rare).verdict == "incomplete"

    def behind(limit):
        return edited(
            PAGED_SUM,
            (KERNEL, f"LIMIT = {limit}\n\n\n{KERNEL}"),
            (LAST, rare.kernel[rare.kernel.index(LAST) :].replace("== 0", "> LIMIT")),
        )

    assert paged.evaluate(behind(1000), full=True, base=behind(10)).verdict == "incomplete"


def test_the_review_shows_the_lines(paged, tmp_path):
    run = make_run(tmp_path / "run", paged, edited(PAGED_SUM), [(with_store_if("length == 0"), "A rare path")])
    shown, text = cli("review", run, "--show", "c1")
    assert len(shown["unreached"]) == 1 and "^ no call reached this line" in text
    cli("review", run, "--html", page := tmp_path / "page.html")
    assert "no call reached this line" in page.read_text()
