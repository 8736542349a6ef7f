import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import psutil
import pytest
from optuna.storages._rdb.models import BaseModel
from sqlalchemy.exc import OperationalError
from support import ROW_NORM, command, row_norm

from warpsmith.errors import InputError, ToolFault
from warpsmith.evaluators.processes import Pool
from warpsmith.search_spaces.storage import open_storage
from warpsmith.search_spaces.tuner import tune


def test_a_killed_worker_or_compile_server_costs_a_retry(evaluator):
    def kill_all():
        while not any(each.children() for each in psutil.Process().children()):  # a server has forked
            time.sleep(0.02)
        for each in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):  # it has ended by itself
                if any("warpsmith.bundle.server" in word or "popen_loky" in word for word in each.cmdline()):
                    each.kill()

    (killer := threading.Thread(target=kill_all, daemon=True)).start()
    verdict = evaluator.evaluate(row_norm(("import cutlass\n", "import cutlass, time; time.sleep(1)\n")))
    assert verdict.failure is None and not killer.is_alive()


def test_a_job_that_always_kills_its_worker_is_our_fault_and_poisons_nothing():
    pool = Pool()

    def last_words():
        print("out of luck", flush=True)
        signal.raise_signal(signal.SIGKILL)

    with pytest.raises(ToolFault, match=r"(?s)died 3 times.*status -9\..*out of luck"):
        pool.call(last_words)
    assert pool.call(os.getppid) == os.getpid()
    with pytest.raises(ToolFault, match="told to exit, with 5"):
        pool.call(sys.exit, 5)

    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ToolFault, match="no number"):
        pool.call(print, Unreadable())


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_death_in_mid_reply_costs_only_that_job_a_retry(tmp_path):
    def bystander():
        with (tmp_path / "starts").open("a") as starts:
            starts.write("x")
        while not (tmp_path / "retried").exists():
            time.sleep(0.01)

    def dies_once():
        from multiprocessing.connection import Connection

        def send_half(connection, data):
            os.write(connection.fileno(), data[: len(data) // 2])
            os._exit(1)

        if (tmp_path / "died").exists():
            return (tmp_path / "retried").write_text("!")
        (tmp_path / "died").touch()
        Connection._send = send_half

    with ThreadPoolExecutor() as threads, contextlib.closing(Pool()) as pool:
        other = threads.submit(pool.call, bystander)
        wait_for((tmp_path / "starts").exists)
        assert pool.call(dies_once) == 1
        other.result()
    assert (tmp_path / "starts").read_text() == "x"


SCRIPT = """
import contextlib, os, pathlib, time
from warpsmith.evaluators.processes import Pool

def job():
    pathlib.Path("busy").touch()
    time.sleep(600)

print("the script runs", flush=True)
with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Pool()) as pool:
    pool.warm_up(1)
    pathlib.Path("starting").touch()
    pool.call(job)
"""


@pytest.mark.parametrize("moment", ["starting", "busy"])
@pytest.mark.parametrize(("send", "sign"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)])
def test_a_script_that_is_stopped_leaves_no_process_and_no_noise(tmp_path, moment, send, sign):
    """It has no `__main__` guard, and its working folder has a file with the name of one of Python's."""
    (tmp_path / "script.py").write_text(SCRIPT)
    (folder := tmp_path / "work").mkdir()
    (folder / "signal.py").write_text("raise ImportError('the wrong signal.py')")
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as script:
        wait_for((folder / moment).exists)
        children = psutil.Process(script.pid).children()
        send(script.pid, sign)
        assert script.communicate(timeout=60)[0] == "the script runs\n"

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert children
    wait_for(lambda: not any(map(runs, children)))
    assert not list(Path("/dev/shm").glob(f"sem.loky-{script.pid}-*"))


@pytest.mark.processes
def test_two_tuners_share_the_work_through_a_database(tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    tuners = [
        subprocess.Popen(command("tune", ROW_NORM, "--study-url", url, "--estimate", "--gpu", "gb300")) for _ in "ab"
    ]
    assert [each.wait(300) for each in tuners] == [0, 0]
    [name] = optuna.get_all_study_names(url)
    trials = optuna.load_study(study_name=name, storage=url).trials
    assert {trial.params["warps"] for trial in trials if "problem" in trial.user_attrs} == {2, 4, 8}


def test_losing_the_race_for_an_empty_databases_tables_twice_costs_only_time(tmp_path, monkeypatch):
    make, losses = BaseModel.metadata.create_all, [OperationalError("", None, Exception("table exists"))] * 2

    def race(engine):
        if losses:
            raise losses.pop()
        make(engine)

    monkeypatch.setattr(BaseModel.metadata, "create_all", race)
    assert open_storage(f"sqlite:///{tmp_path}/studies.db").get_all_studies() == [] and not losses


def test_a_database_that_goes_away_is_named_and_loses_no_trial(evaluator, tmp_path):
    url, seen = f"sqlite:///{tmp_path}/studies.db", []

    def rename(old, new):
        with contextlib.closing(sqlite3.connect(tmp_path / "studies.db")) as database:
            database.execute(f"ALTER TABLE {old} RENAME TO {new}")

    with pytest.raises(ToolFault, match=r"lost the database .*studies\.db: no such table: trials\. "):
        tune(evaluator, row_norm(), url, 3, on_trial=lambda trial: rename("trials", "away"))
    rename("away", "trials")
    [bucket] = tune(evaluator, row_norm(), url, 3, on_trial=seen.append).buckets
    assert (len(seen), len(bucket.trials)) == (2, 3)


def test_a_databases_password_is_not_shown():
    with pytest.raises(InputError, match=r"cannot open the database nosuch://me:\*\*\*@127.0.0.1/studies") as refused:
        open_storage("nosuch://me:secret@127.0.0.1/studies")
    assert "secret" not in str(refused.value)
