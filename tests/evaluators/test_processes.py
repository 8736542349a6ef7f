import contextlib
import os
import signal
import sqlite3
import subprocess
import threading
import time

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
                if any("warpsmith" in word for word in each.cmdline()):
                    each.kill()

    (killer := threading.Thread(target=kill_all, daemon=True)).start()
    verdict = evaluator.evaluate(row_norm(("import cutlass\n", "import cutlass, time; time.sleep(1)\n")))
    assert verdict.failure is None and not killer.is_alive()


def test_a_job_that_always_kills_its_worker_is_our_fault_and_poisons_nothing():
    pool = Pool()
    with pytest.raises(ToolFault, match="died 3 times"):
        pool.call(signal.raise_signal, signal.SIGKILL)
    assert pool.call(os.getppid) == os.getpid()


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
