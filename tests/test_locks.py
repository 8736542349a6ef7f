"""Version 0.1.0 takes a plain flock on the same paths, and must still be kept out, and keep us out."""

import contextlib
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import ROW_NORM

from warpsmith.errors import InputError
from warpsmith.locks import held, in_turn
from warpsmith.runs.log import Log, append_shared
from warpsmith.runs.store import Run
from warpsmith.targets.target import find_target


@contextlib.contextmanager
def flocked(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def test_a_folder(tmp_path):
    with held(tmp_path), pytest.raises(BlockingIOError), flocked(tmp_path):
        pass
    with flocked(tmp_path), pytest.raises(InputError, match="another warpsmith command"), held(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_a_run(tmp_path):
    Run.open_or_create(tmp_path, find_target(str(ROW_NORM)), "gb300", "estimated").close()
    (lock := tmp_path / "lock").write_text("kept")
    with Run(tmp_path), pytest.raises(BlockingIOError), flocked(lock):
        pass
    with flocked(lock), pytest.raises(InputError, match="another warpsmith command"):
        Run(tmp_path)
    assert lock.read_text() == "kept"


def test_a_shared_log(tmp_path):
    log, lock = tmp_path / "hints.jsonl", tmp_path / "hints.lock"
    lock.write_text("kept")
    with in_turn(lock), pytest.raises(BlockingIOError), flocked(lock):
        pass
    with ThreadPoolExecutor() as threads, flocked(lock):
        writers = [threads.submit(append_shared, log, number=number) for number in range(4)]
        assert not wait(writers, timeout=0.2).done and not log.exists()
    assert sorted(record["number"] for record in Log(log).records) == [0, 1, 2, 3]
    assert lock.read_text() == "kept"
