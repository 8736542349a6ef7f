"""Reading the files that people write, and writing ours so that a kill leaves none half done."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from warpsmith.errors import InputError


def read_text(path: Path) -> str:
    """A UTF-8 file's text, with plain newlines and no byte-order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(path, lines_before=error.object.count(b"\n", 0, error.start)) from error
    if "\0" in text:  # UTF-16 with no byte-order mark decodes, with a NUL beside each letter
        raise _not_utf8(path, lines_before=text.count("\n", 0, text.index("\0")))
    return text


def _not_utf8(path: Path, lines_before: int) -> InputError:
    return InputError(f"{path}:{lines_before + 1}: not UTF-8 text; save the file as UTF-8")


def write_atomically(path: Path, content: bytes | str, *, durable: bool = True) -> None:
    """A `durable` file is on the disk before it has its name, so that a power cut leaves no empty one.

    A new file has the rights that the umask gives, and one that is replaced keeps its own.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}")
    with naming(path):
        try:
            with temporary.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    temporary.chmod(path.stat().st_mode & 0o777)
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            os.replace(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write names no file, or only a temporary one."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def require_writable(path: Path) -> None:
    """Of a folder, or of the place for it. Hours of work must not end in that error."""
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, and a folder is needed")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {nearest}: it is read-only")


def drop_torn_line(path: Path) -> None:
    """A kill can leave half a line at the end of a log, and the next one would be appended to it."""
    if path.exists() and not (data := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, data.rfind(b"\n") + 1)


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("WARPSMITH_CACHE") or base / "warpsmith")


def digest(*parts: object) -> str:
    """A content hash of bytes and JSON values."""
    total = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        total.update(hashlib.sha256(data).digest())
    return total.hexdigest()
