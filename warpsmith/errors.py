"""The three parties that can be at fault: the user, the candidate kernel, and warpsmith."""

import difflib
import errno
from collections.abc import Iterable

NEEDS_LINUX = "The CuTe compiler needs Linux. Use a Linux machine, a container or WSL 2."
_BAD_PATH = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)


class InputError(ValueError):
    """Bad usage, or a bad file of the user's. Exit status 2."""


class CandidateError(Exception):
    """The candidate does not compile, or breaks a rule for launchers. It fails the compile gate."""


class GateFailure(Exception):
    """A kernel that a command needs does not pass a gate. Exit status 1."""


class ToolFault(RuntimeError):
    """A dead worker, a full disk or a bug of ours. Exit status 3, and never blamed on a candidate."""


def describe(error: Exception) -> str:
    """For the user, who gets no traceback."""
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return where + (error.strerror or str(error)) + ". Free some space, and run the command again" * full
    if isinstance(error, InputError | GateFailure | ToolFault):
        return str(error)
    return f"warpsmith failed with {error!r}; set WARPSMITH_DEBUG=1 for the traceback"


def exit_status(error: Exception) -> int:
    bad_path = isinstance(error, OSError) and error.errno in _BAD_PATH
    return 2 if bad_path or isinstance(error, InputError) else 1 if isinstance(error, GateFailure) else 3


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is no valid `what`, and what would be."""
    names = list(known)
    by_lower = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    advice = f"did you mean {by_lower[nearest[0]]!r}?" if nearest else f"choose from {', '.join(names) or 'nothing'}"
    return f"unknown {what} {name!r}; {advice}"
