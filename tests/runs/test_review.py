from dataclasses import replace
from pathlib import Path

import pytest
from support import BARRIER, FASTER, cli, row_norm

from warpsmith.runs.compiled_changes import changes
from warpsmith.runs.risks import find_risks
from warpsmith.runs.store import Run


def test_the_list_puts_risks_first_and_model_text_stays_text(run_folder):
    with Run(run_folder):  # as if the agent were still at work
        listed, shown = cli("review", run_folder)
    assert [each["verdict"] for each in listed["candidates"]] == ["pass", "fail", "fail", "pass", "pass"]
    assert (listed["best"], listed["spent"]) == ("c4", {"tokens": 1_100_000, "dollars": 4.5})
    assert shown.index("removes sync_threads") < shown.index("The kernel to start from")
    patch = cli("review", run_folder, "--show", "C3")[1]
    assert "[red]x \\x1b[2J \\u202e" in patch and not set("\x1b\u202e") & set(shown + patch)


def test_findings_are_pinned_to_their_lines(run_folder):
    lines = cli("review", run_folder, "--show", "c1")[0]["diff"].split("\n")
    pinned = {lines[i - 1].split(None, 2)[2].lstrip()[:13]: line for i, line in enumerate(lines) if " ^ race" in line}
    assert "write here" in pinned["store(partial"] and "read here" in pinned["total = load("]
    assert "inverse = =" in cli("review", run_folder, "--show", "c2")[0]["diff"].split("^ kernel.py")[0].split("\n")[-2]
    whole, shown = cli("review", run_folder, "--show", "best", "--against", "c0")
    assert "launch_dependents" in whole["diff"] and "tuned.json" in whole["diff"] and "chosen" in shown


def test_a_decision_is_for_one_hash(run_folder):
    def decisions():
        return {c["id"]: c["decision"]["approved"] for c in cli("review", run_folder)[0]["candidates"] if c["decision"]}

    decision, _ = cli("review", run_folder, "--approve", "c3", "--note", "Reads well")
    assert decision["note"] == "Reads well" and decisions() == {"c3": True}  # c4 differs only in its parameters
    assert "has the hash" in cli("review", run_folder, "--approve", "c4", "--hash", decision["content"], status=2)[1]
    assert "at the sync gate" in cli("review", run_folder, "--approve", "c1", status=2)[1]
    assert "from c0 to c4" in cli("review", run_folder, "--reject", "c9", status=2)[1]
    cli("review", run_folder, "--reject", "c3")
    assert decisions() == {"c3": False}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a()\nsync_threads()\nb()", "a()\nb()", "removes sync_threads"),
        ("a()\nsync_threads()\nb()", "a()\n# sync_threads()\nb()", "removes sync_threads"),
        ("sync_threads()", "sync_warp()", "weakens sync_threads"),
        ("cluster_arrive()", "cluster_arrive_relaxed()", "weakens cluster_arrive"),
        ("griddepcontrol_wait()\na()\nb()", "a()\nb()\ngriddepcontrol_wait()", "moves griddepcontrol_wait"),
        ("fence_acq_rel_sys()", "", "removes fence_acq_rel_sys"),
        ('store(p, sem="release")', 'store(p, sem="relaxed")', "weakens release"),
        ('store(p, scope="sys")', 'store(p, scope="gpu")', "weakens sys"),
        ("total = Float32(0)", "total = BFloat16(0)", "adds BFloat16"),
        ("exp(x, fastmath=False)", "exp(x, fastmath=True)", "adds fastmath"),
        ('"""One barrier."""\nx = 1  # a fence', "x = 2\nsync_threads()", None),
        ("if a:\n    sync_threads()", "if a:\n    b()\n    sync_threads()", None),
    ],
)
def test_risks_in_source(old, new, expected):
    assert [risk.what for risk in find_risks(old, new, None, None)] == [expected] * bool(expected)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ((BARRIER, "    if cutlass.const_expr(cfg.width < 0):\n    " + BARRIER), "loses bar.sync"),
        (("dot(values, values)", "dot(values.to(out.dtype), values)"), "gains cvt.rn.bf16.f32"),
    ],
)
def test_risks_that_only_the_compiled_code_shows(evaluator, edit, expected):
    old, new = row_norm(), row_norm(edit)
    assert not find_risks(old.kernel, new.kernel, None, None)
    [risk] = find_risks(old.kernel, new.kernel, evaluator.evaluate(old), evaluator.evaluate(new))
    assert expected in risk.what and ("sync_threads" in risk.code or "out.dtype" in risk.code)


def test_an_approximation_behind_a_helper(evaluator):
    old, new = (
        row_norm(
            ("import Float32\n", "import Float32\nfrom warpsmith.kernels.arithmetic import fast_exp\n"),
            ("0.5 *", f"0.5 * {exp}(-1e-30 * total) *"),
        )
        for exp in ("cute.math.exp", "fast_exp")
    )
    [risk] = find_risks(old.kernel, new.kernel, evaluator.evaluate(old), evaluator.evaluate(new))
    assert (risk.kind, risk.what) == ("precision", "the compiled code loses the exact exp") and "inverse =" in risk.code


def test_an_instruction_has_its_real_name_and_a_stored_verdicts_spelling_is_no_change(evaluator):
    exp = ("0.5 *", "0.5 * cute.math.exp2(-1e-30 * total, fastmath=True) *")
    kernels = row_norm(), row_norm(exp), row_norm(exp, FASTER)
    plain, first, second = (evaluator.evaluate(each) for each in kernels)
    lines = [each.kernel.split("\n") for each in kernels]
    assert [each.what for each in changes(*lines[:2], plain, first)] == ["the compiled code gains ex2.approx.ftz.f32"]
    stored = type(first).model_validate_json(first.model_dump_json().replace("ex2.", "e."))
    assert stored != first and changes(*lines[1:], stored, second) == []


def test_a_cluster_barrier_that_is_moved_and_relaxed(evaluator):
    """Behind an alias, so that only the compiled code shows it."""
    store = "    if thread % 32 == 0:\n"
    old, new = (
        row_norm(
            ("use_pdl=True", "use_pdl=True, cluster=(1, 1, 1)"),
            ("@cute.kernel", f'meet = getattr(cute.arch, "cluster" + "_arrive{relaxed}")\n\n\n@cute.kernel'),
            (BARRIER, BARRIER + "    cute.arch.cluster_wait()\n"),
            (before, "    meet()\n" + before),
        )
        for relaxed, before in (("", BARRIER), ("_relaxed", store))
    )
    found = [risk.what for risk in find_risks(old.kernel, new.kernel, evaluator.evaluate(old), evaluator.evaluate(new))]
    assert "the compiled code changes barrier.cluster.arrive to barrier.cluster.arrive.relaxed" in found
    assert any("moves barrier.cluster.arrive.relaxed past the st.shared" in what for what in found)


def test_a_change_in_the_bytes_moved_is_flagged_and_a_harmless_edit_is_not(evaluator):
    old = row_norm()
    renamed = row_norm(FASTER)
    renamed = replace(renamed, kernel="\n\n" + renamed.kernel.replace("values", "given").replace("partial", "sums"))
    before, after = evaluator.evaluate(old), evaluator.evaluate(renamed)
    assert find_risks(old.kernel, renamed.kernel, before, after) == []
    after.cases[0].profile.counts.hbm_bytes //= 2
    [risk] = find_risks(old.kernel, renamed.kernel, before, after)
    assert risk.kind == "traffic" and "the bytes of HBM go from" in risk.what


def test_a_rejected_ancestor_shows_on_its_descendants(run_folder):
    cli("review", run_folder, "--reject", "c3", "--note", "Too early")
    assert [each["rejected_ancestors"] for each in cli("review", run_folder)[0]["candidates"]] == [[]] * 4 + [["c3"]]
    assert all("Too early" in cli("review", run_folder, option, "c4")[1] for option in ("--show", "--approve"))


def cut_lines(path):
    path.write_text("".join(path.read_text().splitlines(True)[:-1]))


def swap(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("ledger.jsonl", cut_lines, "is truncated"),
        ("ledger.jsonl", lambda path: path.write_bytes(path.read_bytes()[:-9]), "is truncated"),
        ("ledger.jsonl", lambda path: path.unlink(), "is missing"),
        ("ledger.jsonl", swap('"outcome": "fail"', '"outcome": "pass"'), "was edited"),
        ("reviews.jsonl", swap("false", "true"), "was edited"),
        ("run.json", swap("estimated", "measured"), "was edited"),
        ("run.json", cut_lines, "is damaged"),
        ("run.json", lambda path: path.unlink(), "is not a run"),
        ("contract.py", swap("1e-5", "1e-2"), "was edited"),
        ("candidates.git", lambda path: path.rename(path.with_name("gone")), "is missing"),
        ("candidates.git", lambda path: [file.unlink() for file in path.glob("objects/*/*")], "does not hold commit"),
    ],
)
def test_damage_is_named(run_folder, file, damage, cause):
    cli("review", run_folder, "--reject", "c3")
    damage(run_folder / file)
    message = cli("review", run_folder, status=2)[0]["error"]
    assert file in message and cause in message


@pytest.mark.parametrize(("damage", "cause"), [(swap("race", "none"), "was edited"), (Path.unlink, "is missing")])
def test_a_damaged_verdict_is_named(run_folder, damage, cause):
    [file] = run_folder.glob("verdicts/c1-*")
    damage(file)
    assert f"{file} {cause}" in cli("review", run_folder, status=2)[0]["error"]
