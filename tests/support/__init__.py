import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from warpsmith.cli.app import main
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.library import Library

ROW_NORM, RANK_SUM, PAGED_SUM = (Path(__file__).parent / name for name in ("row_norm", "rank_sum", "paged_sum"))
SCALED_ROWS = ROW_NORM.with_name("scaled_rows")
BARRIER = "    cute.arch.sync_threads()\n"
WAIT = "    cute.arch.griddepcontrol_wait()\n"
FASTER = (WAIT, "    cute.arch.griddepcontrol_launch_dependents()\n" + WAIT)
"""An edit that hides the prologue behind the kernel before."""
HOSTILE = "</template></script><img src=x onerror='window.ran=1'><script>window.ran=1</script> [red]x \x1b[2J \u202e"
ENDLESS = ("    if thread % 32", "    while square > -1:\n        square = square + 1\n    if thread % 32")


def row_norm(*edits, space=None):
    return edited(ROW_NORM, *edits, space=space)


def edited(folder, *edits, space=None):
    """A small target's candidate, with each (old, new) replaced once."""
    candidate = Candidate.from_folder(folder)
    for old, new in edits:
        assert candidate.kernel.count(old) == 1, old
        candidate = replace(candidate, kernel=candidate.kernel.replace(old, new))
    return replace(candidate, space=space or candidate.space)


def with_edit_anywhere(candidate, old, new):
    """`old` occurs once in its kernel or, failing that, in what the kernel imports."""
    if old in candidate.kernel:
        assert candidate.kernel.count(old) == 1, old
        return replace(candidate, kernel=candidate.kernel.replace(old, new))
    imported = candidate.library.imported_by_kernel(candidate.kernel)
    [(module, source)] = [(module, source) for module, source in imported.items() if old in source]
    assert source.count(old) == 1, old
    return replace(candidate, library=Library({module: source.replace(old, new)}))


def line_of(text, source):
    return source[: source.index(text)].count("\n") + 1


def command(*arguments):
    return [sys.executable, "-m", "warpsmith", *map(str, arguments)]


def warpsmith(*arguments, cwd=None, status=0, last=()):
    """Runs the command line with --json. Returns its value, and what it showed on the terminal."""
    done = subprocess.run(command(*arguments, "--json", *last), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr + done.stdout[-2000:]
    return json.loads(done.stdout), done.stderr


def fake_gpu_environment(fault=""):
    """Makes every Python process that is started with it see the driver double."""
    here = Path(__file__).parent
    return {
        "PYTHONPATH": os.pathsep.join([str(here / "gpu_site"), str(here)]),
        "FAKE_CUDA_FAULT": fault,
        "GLOO_SOCKET_IFNAME": "lo",
    }


def cli(*arguments, cwd=".", status=0):
    """As `warpsmith`, in this process, which saves starting torch, the workers and the compilers."""
    out, shown = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["warpsmith", *map(str, arguments), "--json"]),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(shown),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == status, shown.getvalue() + out.getvalue()[-2000:]
    return json.loads(out.getvalue()), shown.getvalue()
