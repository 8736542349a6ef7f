"""Keeps, for each instruction of a kernel, the Python calls that made it.

PTX has room for one source line. So each chain of calls gets a number, which takes the place of that line's column, and
comments at the end of the PTX list the chains.
"""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

Calls = tuple[tuple[str, int], ...]
"""Files and lines, from the kernel's own down to the innermost helper's."""
_FIRST, _LAST = 1000, 0xFFFF  # of the numbers: past any real column, and within what LLVM keeps
_PLACE = re.compile(r'"(?P<file>[^"\\]+)":(?P<line>\d+):\d+\)+$')
_COMMENT = re.compile(r"(?m)^// calls (\d{4,5})((?: [^\s:]+:\d{1,9}){1,64})$")


def read_chains(ptx: str) -> dict[str, Calls]:
    """By the column, as it is written."""
    return {
        number: tuple((file, int(line)) for file, line in (call.split(":") for call in calls.split()))
        for number, calls in _COMMENT.findall(ptx)
    }


def comments(numbers: Mapping[Calls, int], ptx: str, shorten: Callable[[Path], str]) -> str:
    """For the chains that are left in the PTX."""
    used = set(map(int, re.findall(r"\.loc\s+\d+\s+\d+\s+(\d+)", ptx)))
    return "".join(
        f"// calls {number} " + " ".join(f"{shorten(Path(file))}:{line}" for file, line in calls) + "\n"
        for calls, number in numbers.items()
        if number in used
    )


@contextlib.contextmanager
def numbered_chains() -> Iterator[dict[Calls, int]]:
    """While the DSL traces."""
    import cutlass
    from cutlass._mlir import ir
    from cutlass._mlir_helpers.op import loc_transform

    numbers: dict[Calls, int] = {}
    stack = _Stack((str(Path(cutlass.__file__).parent), str(Path(contextlib.__file__).with_suffix("")), __file__))

    def with_chain(location: Any) -> Any:
        place = _PLACE.search(str(location))  # its fields differ between versions of the DSL
        if not place:
            return location
        calls = stack.calls(sys._getframe(1))
        if (number := numbers.setdefault(calls, _FIRST + len(numbers))) > _LAST:
            return location
        return ir.Location.file(place["file"], int(place["line"]), number)

    with loc_transform(with_chain):
        yield numbers


class _Stack:
    """It is asked for every operation, so it remembers the callers of each frame, which stay while that runs."""

    def __init__(self, plumbing: tuple[str, ...]) -> None:
        self._plumbing = plumbing
        self._callers: dict[FrameType, tuple[Calls, tuple[str, str]]] = {}

    def calls(self, frame: FrameType | None) -> Calls:
        return self._down_to(frame)[0]

    def _down_to(self, frame: FrameType | None) -> tuple[Calls, tuple[str, str]]:
        """With the innermost's file and function.

        The DSL makes each branch and loop a function of its own. The innermost stands for the one around them.
        """
        while frame and (code := frame.f_code).co_name != "kernel_wrapper":
            if not (file := code.co_filename).startswith(self._plumbing) and not file.endswith("kernels/tracing.py"):
                if frame not in self._callers or code.co_flags & inspect.CO_GENERATOR:
                    self._callers[frame] = self._down_to(frame.f_back)
                (calls, caller), own = self._callers[frame], (file, code.co_qualname.partition(".<locals>")[0])
                return (*(calls[:-1] if caller == own else calls), (file, frame.f_lineno)), own
            frame = frame.f_back
        return (), ("", "")
