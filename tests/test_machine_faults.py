"""The machine fails, or the user interrupts. Nothing is lost or blamed on the kernel, and no traceback shows."""

import ctypes
import errno
import itertools
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import BARRIER, ROW_NORM, cli, command, row_norm

from warpsmith.locks import held
from warpsmith.runs.store import Run

pytestmark = pytest.mark.processes
ESTIMATED = ("--estimate", "--gpu", "gb300")
OPTIMIZE = ("optimize", ROW_NORM, *ESTIMATED, "--trials", 2, "--run-dir")


def outcome(result):
    return result["best_us"], [(each["id"], each["verdict"], each["tier"]) for each in result["candidates"]]


def test_a_disk_that_fills_at_any_write(tmp_path, monkeypatch):
    whole = outcome(cli(*OPTIMIZE, tmp_path / "whole")[0])

    def fills_after(writes):
        count = itertools.count()

        def fsync(descriptor):
            if next(count) >= writes:
                path = os.readlink(f"/proc/self/fd/{descriptor}")
                os.truncate(path, max(0, os.path.getsize(path) - 5))  # the write is torn
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return fsync, count

    fsync, count = fills_after(10**9)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        cli(*OPTIMIZE, tmp_path / "counted")
    total = next(count)
    assert total > 30
    for writes in range(total):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fills_after(writes)[0])
            assert "No space left on device. Free some" in cli(*OPTIMIZE, tmp_path / str(writes), status=3)[0]["error"]
        assert outcome(cli(*OPTIMIZE, tmp_path / str(writes))[0]) == whole, writes


def test_a_full_temporary_folder_is_not_the_kernels_fault(evaluator, monkeypatch):
    broken, usage = row_norm((BARRIER, "    ) no room\n")), shutil.disk_usage("/")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=4096))
        verdict = evaluator.evaluate(broken)
    assert verdict.verdict == "error" and "is full" in verdict.failure.problem
    assert evaluator.evaluate(broken).verdict == "fail"


def without_privilege(*arguments, **options):
    """Root may write anywhere, unless it gives up CAP_DAC_OVERRIDE."""
    libc = ctypes.CDLL(None)
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, preexec_fn=lambda: libc.prctl(24, 1, 0, 0, 0), **options
    )
    assert "Traceback" not in done.stderr and "warpsmith failed" not in done.stderr, done.stderr
    return done


def test_read_only_folders(tmp_path):
    cli(*OPTIMIZE, run := tmp_path / "run")
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    try:
        assert without_privilege("review", run, "--show", "best").returncode == 0
        no_cache = os.environ | {"WARPSMITH_CACHE": str(tmp_path / "cache")}
        assert without_privilege("evaluate", ROW_NORM, *ESTIMATED, cwd=tmp_path, env=no_cache).returncode == 0
        for arguments in [
            (*OPTIMIZE, run),
            ("review", run, "--approve", "best"),
            ("review", run, "--html", run / "page.html"),
            ("export", "--out", run / "dist"),
            ("kit", "--out", run / "kit"),
            ("new", run / "mine"),
        ]:
            done = without_privilege(*arguments)
            assert done.returncode == 2 and str(run) in done.stderr, done.stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


MOMENTS = {
    "loading torch": lambda process, folder: "libtorch" in Path(f"/proc/{process.pid}/maps").read_text(),
    "opening the run": lambda process, folder: (folder / "run").exists(),
    "starting the compiler": lambda process, folder: any(folder.glob("tmp/warpsmith-*")),
    "compiling": lambda process, folder: any(folder.glob("tmp/*/*/asleep")),
}


def as_a_terminal(pid, sign):
    os.killpg(pid, sign)


def to_another_thread(pid, sign):
    """For a signal to the process, Linux may choose any thread that does not block it."""

    def blocks(task):
        return int(re.search(r"SigBlk:\s*(\w+)", (task / "status").read_text())[1], 16) >> (sign - 1) & 1

    newest = max(int(task.name) for task in Path(f"/proc/{pid}/task").iterdir() if not blocks(task))
    assert newest != pid
    assert ctypes.CDLL(None).tgkill(pid, newest, sign) == 0


@pytest.mark.parametrize(
    ("moment", "send"), [*((moment, as_a_terminal) for moment in MOMENTS), ("compiling", to_another_thread)]
)
def test_ctrl_c(tmp_path, moment, send):
    """The kernel's Python would take a minute."""
    (tmp_path / "slow.py").write_text("import time\nopen('asleep', 'w')\ntime.sleep(50)\n")
    (scratch := tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        command(*OPTIMIZE, tmp_path / "run", "--kernel", tmp_path / "slow.py"),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(scratch)},
    ) as process:
        while not MOMENTS[moment](process, tmp_path):
            assert process.poll() is None
            time.sleep(0.005)
        send(process.pid, signal.SIGINT)
        shown = process.communicate(timeout=30)[0]
    assert process.returncode == 130 and "Traceback" not in shown, shown
    assert not list(scratch.glob("warpsmith-*"))


def test_two_commands_on_one_folder(tmp_path):
    cli(*OPTIMIZE, run := tmp_path / "run")
    with Run(run):
        for arguments in [(*OPTIMIZE, run), ("kit", run, "--out", tmp_path / "kit")]:
            assert "another warpsmith command" in cli(*arguments, status=2)[0]["error"]
        assert cli("review", run, "--approve", "best")[0]["approved"]
        assert cli("hint", run, "Go on")[0]["hints"] == ["Go on"]
    with held(plan := tmp_path / "plan"):
        refused, _ = cli("draft", "--acceptance-length", 3, "--out", plan, *ESTIMATED, status=2)
        assert "another warpsmith command" in refused["error"]


def test_corrupt_cache_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path))
    first, _ = cli("evaluate", ROW_NORM, *ESTIMATED)
    entries = sorted(file for file in tmp_path.rglob("*") if file.is_file())
    damages = [lambda data: b"", lambda data: data[:-3], lambda data: data[:-1] + b"?", lambda data: data[32:]]
    assert len(entries) >= 3
    for file, damage in zip(entries, itertools.cycle(damages)):
        file.write_bytes(damage(file.read_bytes()))
    assert cli("evaluate", ROW_NORM, *ESTIMATED)[0] == first
