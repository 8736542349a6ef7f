"""An append-only file of JSON lines that survives a kill at any moment, and shows any later change.

Each line's sum covers it and all before it. A second file holds the number of lines that were
written whole, which tells a cut file from one whose writer was killed.
"""

import json
import os
from pathlib import Path
from typing import Any

from warpsmith.errors import InputError
from warpsmith.files import digest, drop_torn_line, naming, write_atomically
from warpsmith.locks import in_turn


class Log:
    def __init__(self, path: Path, *, writable: bool = True) -> None:
        """One that is not writable can be read while another process appends."""
        self.path, self._count = path, path.with_suffix(".count")
        self.records: list[dict[str, Any]] = []
        self._sum = ""
        counted = self._count.read_bytes() if self._count.exists() else None
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
            try:
                record = dict(json.loads(line))
            except (ValueError, TypeError):
                raise InputError(f"{path}:{number}: not a JSON record; the file was edited or damaged") from None
            if record.pop("sum", None) != self._next_sum(record):
                raise InputError(f"{path}:{number}: the file was edited here; the record does not match its sum")
            self.records.append(record)
        if counted is None and len(self.records) > 1 and not self._count.exists():
            raise InputError(f"{self._count} is missing")
        if counted and counted.isdigit() and len(self.records) < int(counted):
            state = f"truncated: it has {len(self.records)} of {int(counted)} records" if path.exists() else "missing"
            raise InputError(f"{path} is {state}")
        if writable:
            drop_torn_line(path)

    def append(self, **fields: Any) -> dict[str, Any]:
        record = dict(json.loads(json.dumps(fields)))
        try:
            with naming(self.path), self.path.open("ab") as file:
                file.write(json.dumps(record | {"sum": self._next_sum(record)}).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except BaseException:  # the line may or may not be there, and a later one must follow what is
            reread = Log(self.path)
            self.records[:], self._sum = reread.records, reread._sum
            raise
        self.records.append(record)
        write_atomically(self._count, str(len(self.records)))
        return record

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        return [record for record in self.records if record.get("event") in kinds]

    def _next_sum(self, record: dict[str, Any]) -> str:
        self._sum = digest(self._sum, record)[:16]
        return self._sum


def append_shared(path: Path, **fields: Any) -> None:
    """To a log that any number of commands may be writing to."""
    with in_turn(path.with_suffix(".lock")):
        Log(path).append(**fields)
