"""What a run prints as it goes."""

from dataclasses import replace

from warpsmith.cli.terminal import Terminal
from warpsmith.runs.entries import Entry


def test_a_verdict_stands_under_its_own_candidate(evaluator, capsys):
    verdict, terminal = evaluator.evaluate(evaluator.target.candidate()), Terminal(False)
    start, edit = (Entry(name, "", "", None, "model", why) for name, why in [("c0", "The start"), ("c1", "An edit")])
    for entry in (start, start, edit, start, replace(start)):
        terminal.judged(entry, verdict, False)
    lines = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith(("c", "    pass"))]
    assert lines == ["c0", "pass", "pass", "c1", "pass", "c0", "pass", "c0", "pass"]
