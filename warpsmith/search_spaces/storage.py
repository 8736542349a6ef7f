"""Where Optuna's studies are kept: a journal file, or a database that several commands share."""

import contextlib
import functools
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from sqlalchemy.exc import SQLAlchemyError

from warpsmith.errors import InputError, ToolFault
from warpsmith.files import drop_torn_line


def open_storage(place: Path | str) -> JournalStorage | RDBStorage:
    """A journal file, or the URL of a database."""
    if isinstance(place, str):
        return _database(place)
    place.parent.mkdir(parents=True, exist_ok=True)
    lock = JournalFileOpenLock(str(place), grace_period=3)
    lock.acquire()  # another thread's line is not torn, only unfinished
    try:
        drop_torn_line(place)
    finally:
        lock.release()
    return JournalStorage(JournalFileBackend(str(place), lock))


@functools.cache
def _database(url: str) -> RDBStorage:
    def connect() -> RDBStorage:
        return RDBStorage(url, {"pool_pre_ping": True})  # a run idles for longer than servers keep a connection

    try:
        for _ in range(4):  # all that find it empty make its tables, and those that lose must not come back together
            with contextlib.suppress(SQLAlchemyError):
                return connect()
            time.sleep(random.uniform(0.1, 0.7))
        return connect()
    except (SQLAlchemyError, ImportError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot open the database {_fault(url, error)}") from None


@contextlib.contextmanager
def using(place: Path | str) -> Iterator[JournalStorage | RDBStorage]:
    """Opens it, and names a database that fails afterwards. Optuna would blame the data."""
    try:
        yield open_storage(place)
    except (StorageInternalError, SQLAlchemyError) as error:
        advice = "The stored trials are kept: run the command again when it is back"
        raise ToolFault(f"lost the database {_fault(place, error)}. {advice}") from None


def _fault(url: Path | str, error: BaseException) -> str:
    """Without the password."""
    while error.__cause__:
        error = error.__cause__
    reason = str(error).partition("\n")[0]
    return re.sub(r"(://[^:/@]*):[^@]*@", r"\1:***@", f"{url}: {reason}")
