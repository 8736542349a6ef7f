"""The three parties that can be at fault: the user, the candidate kernel, and warpsmith."""

import difflib
from collections.abc import Iterable

NEEDS_LINUX = "The CuTe compiler needs Linux. Use a Linux machine, a container or WSL 2."


class InputError(ValueError):
    """Bad usage, or a bad file of the user's. Exit status 2."""


class CandidateError(Exception):
    """The candidate does not compile, or breaks a rule for launchers. It fails the compile gate."""


class GateFailure(Exception):
    """A kernel that a command needs does not pass a gate. Exit status 1."""


class ToolFault(RuntimeError):
    """A dead worker, a full disk or a bug of ours. Exit status 3, and never blamed on a candidate."""


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is no valid `what`, and what would be."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names) or 'nothing'}"
    return f"unknown {what} {name!r}; {advice}"
