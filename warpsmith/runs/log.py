"""An append-only file of JSON lines that survives a kill at any moment."""

import json
import os
from pathlib import Path
from typing import Any

from warpsmith.errors import InputError
from warpsmith.files import drop_torn_line


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[dict[str, Any]] = []
        drop_torn_line(path)
        for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
            try:
                self.records.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                raise InputError(f"{path}:{number}: not a JSON record; the file was edited or damaged") from None

    def append(self, **record: Any) -> dict[str, Any]:
        with self.path.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.records.append(record)
        return record

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        return [record for record in self.records if record.get("event") in kinds]
