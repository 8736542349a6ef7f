"""Formats a kernel's printf."""

import re
import struct

_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh|h|ll|l|z)?([diuoxXcfFeEgGps%])")


def formatted(format_text: bytes, arguments: bytes) -> str:
    """`arguments` are packed as for vprintf: four or eight bytes each, aligned. A string shows as its address."""
    at = 0

    def convert(match: re.Match[str]) -> str:
        nonlocal at
        flags, length, letter = match.groups()
        if letter == "%":
            return letter
        wide = length in ("l", "ll", "z") or letter in "ps"
        code = "d" if letter in "fFeEgG" else "iq"[wide] if letter in "di" else "IQ"[wide]
        size = struct.calcsize(code)
        at += -at % size + size
        [value] = struct.unpack(code, arguments[at - size : at].ljust(size, b"\0"))
        return f"{value:#x}" if letter in "ps" else f"%{flags}{letter}" % (value % 256 if letter == "c" else value)

    return _CONVERSION.sub(convert, format_text.decode(errors="replace"))
