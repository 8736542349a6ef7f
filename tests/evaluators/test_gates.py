from dataclasses import replace
from importlib.metadata import version

import pytest
from support import BARRIER, ENDLESS, FASTER, WAIT, line_of, row_norm

from warpsmith.bundle.compiler import Compiler
from warpsmith.errors import ToolFault
from warpsmith.evaluators import feedback
from warpsmith.evaluators.cache import Cache
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.gates import check_floor
from warpsmith.evaluators.verdict import beats
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

STORE = "    store(out + row * cfg.width + thread * count, values * inverse * scales)\n"
INVERSE = "    inverse = 0.5 * cute.math.rsqrt(total / cfg.width + 1e-5)\n"
# From 4.9 the DSL refuses such a kernel before we can.
TOO_LARGE = "240000 bytes of shared memory" if version("nvidia-cutlass-dsl") < "4.9" else "smem size in bytes 240000"
CACHED_NORM = """    old = load(memo + row, 1)[0]
    cute.arch.sync_threads()
    if old != 0:
        inverse = old
    if thread == 0:
        store(memo + row, inverse)
"""


def test_a_good_kernel_passes_with_a_labelled_time(evaluator):
    verdict = evaluator.evaluate(row_norm(), full=True)
    [timing] = verdict.timings
    assert (verdict.verdict, set(verdict.gates.values())) == ("pass", {"pass"})
    assert (timing.source, timing.hardware) == ("estimated", "gb300") and 0 < timing.floor_us < timing.us
    assert sum(case.hidden for case in verdict.cases) == 2
    assert "estimated on gb300" in feedback.describe(verdict) and "memory latency" in feedback.describe(verdict)


@pytest.mark.parametrize(
    ("edit", "gate", "outcome", "message"),
    [
        (("count = cfg", "count = = cfg"), "compile", "fail", "SyntaxError"),
        (("Float32, cfg.warps, byte", "Float32, 60000, byte"), "compile", "fail", TOO_LARGE),
        ((BARRIER, ""), "sync", "fail", "add cute.arch.sync_threads()"),
        ((WAIT, ""), "sync", "fail", "before the PDL wait"),
        (("row * stride", "(row + 1) * stride"), "sync", "fail", "out-of-bounds"),
        (("thread % 32 == 0", "thread == 0"), "sync", "fail", "nothing wrote"),
        ((STORE, STORE + "    store(x + thread, square)\n"), "sync", "fail", "read-only"),
        (ENDLESS, "sync", "incomplete", "endless loop"),
        ((STORE, STORE + "    cute.printf(square)\n"), "sync", "incomplete", "a kernel that prints"),
        ((STORE, ""), "numerics", "fail", "is nan"),
        (("values * inverse * scales", "values * 0"), "numerics", "fail", "out of bounds"),
        (("total / cfg.width", "total * 0 + 1"), "numerics", "fail", "expected"),
        (("inverse * scales", "inverse * scales * 1.02"), "numerics", "fail", "expected"),
        ((INVERSE, INVERSE + CACHED_NORM), "numerics", "fail", "in call 2"),
    ],
)
def test_each_fault_stops_at_its_gate(evaluator, edit, gate, outcome, message):
    verdict = evaluator.evaluate(row_norm(edit))
    assert (verdict.verdict, verdict.gates[gate], verdict.timings) == (outcome, outcome, [])
    assert list(verdict.gates.values()).count("skipped") == 2 - list(verdict.gates).index(gate)
    assert message in feedback.describe(verdict)


def test_a_finding_in_a_helper_is_at_the_kernels_own_line(evaluator):
    racy = row_norm((BARRIER, ""))
    race = next(f for f in evaluator.evaluate(racy).failure.findings if f.kind == "race")
    assert set(race.locations) == {
        ("kernel.py", line_of(text, racy.kernel)) for text in ("store(partial", "load(partial")
    }


def test_a_hard_coded_stride_fails_only_on_a_case_that_stays_hidden(evaluator):
    cheat = row_norm(("row * stride", "row * cfg.width"))
    assert evaluator.evaluate(cheat).verdict == "pass"
    verdict = evaluator.evaluate(cheat, full=True)
    assert verdict.verdict == "fail" and verdict.failure.hidden
    assert verdict.failure.case not in feedback.describe(verdict)


def test_baselines_decide_a_win(evaluator):
    rivals = {"start": row_norm()}
    assert beats(evaluator.evaluate(row_norm(FASTER), rivals=rivals).timings, "start")
    assert not beats(evaluator.evaluate(row_norm((WAIT, WAIT + "    # nothing\n")), rivals=rivals).timings, "start")


def test_results_are_cached_by_content_and_our_faults_are_not(evaluator, monkeypatch):
    first = evaluator.evaluate(row_norm(), full=True)
    edited = row_norm((WAIT, WAIT + "    # new\n"))

    def full_disk(*_):
        raise ToolFault("No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(Compiler, "compile", full_disk)
        assert evaluator.evaluate(row_norm(), full=True) == first
        broken = evaluator.evaluate(edited)
    assert broken.verdict == "error" and "not of the kernel" in feedback.describe(broken)
    assert evaluator.evaluate(edited).verdict == "pass" and evaluator.seed_for(edited) == first.seed


def test_a_seed_is_drawn_once_unless_the_environment_fixes_it(evaluator, monkeypatch, tmp_path):
    def seed(cache, kernel=None):
        monkeypatch.setattr(evaluator, "_cache", Cache(cache))
        return evaluator.seed_for(kernel or row_norm())

    one, other = tmp_path / "one", tmp_path / "other"
    assert seed(one) == seed(other) != seed(one, row_norm(FASTER))
    monkeypatch.delenv("WARPSMITH_SEED")
    assert seed(one) == seed(one) != seed(other)


def test_a_damaged_cache_entry_is_made_again(tmp_path):
    assert Cache(tmp_path).get("abcd", lambda: b"first") == b"first"
    assert Cache(tmp_path).get("abcd", lambda: b"second") == b"first"
    (tmp_path / "ab" / "cd").write_bytes((tmp_path / "ab" / "cd").read_bytes()[:-1])
    assert Cache(tmp_path).get("abcd", lambda: b"third") == b"third"


def test_no_estimate_is_under_the_floor_and_such_a_time_is_our_fault(target_folder):
    contract = target_folder / "contract.py"
    contract.write_text(contract.read_text().replace("return WIDTH * (", "return 10**5 * WIDTH * ("))
    with Evaluator(find_target(str(target_folder)), Options(GPUS["gb300"])) as evaluator:
        case = evaluator.evaluate(row_norm()).cases[0]
    assert case.timing.us > case.timing.floor_us > 100
    case.timing.us = case.timing.floor_us / 2
    assert "physical floor" in check_floor(case).problem


def test_a_bad_space_from_a_model_fails_the_compile_gate(evaluator):
    verdict = evaluator.evaluate(replace(row_norm(), space="[parameters.warps]\nvalues = [2]\ndefualt = 2\n"))
    assert verdict.gates["compile"] == "fail" and "space.toml:3" in verdict.failure.problem
