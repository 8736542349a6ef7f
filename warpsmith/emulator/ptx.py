"""Parses PTX text. Anything that is not understood is an error, so no instruction can hide from the checker."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from warpsmith.bundle.call_chains import Calls, read_chains


class PtxError(ValueError):
    pass


class Register(NamedTuple):
    name: str
    scope: int
    bits: int
    """1 for a predicate."""


class Symbol(NamedTuple):
    """A variable, a label, a special register, a literal or the sink `_`, as written."""

    text: str


class Negated(NamedTuple):
    predicate: "Operand"


class Address(NamedTuple):
    base: "Operand"
    offset: int


class TensorAddress(NamedTuple):
    """`[map, {x, y}]`"""

    base: "Operand"
    coordinates: tuple["Operand", ...]


class Group(NamedTuple):
    """`{a, b}`, or the pair of results `a|b`."""

    items: tuple["Operand", ...]


Operand = Register | Symbol | Negated | Address | TensorAddress | Group


@dataclass(slots=True)
class Instruction:
    opcode: str
    operands: list[Operand]
    guard: Operand | None
    file: int
    line: int
    scopes: tuple[int, ...]
    lineless: bool = False
    """The compiler made it up or merged it from several lines, and `line` is that of the code before."""
    ptx_line: int = 0
    calls: Calls = ()


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    size: int
    align: int
    external: bool
    data: bytes = b""
    type: str = ""
    """Such as `u32`; empty for an array."""


@dataclass
class Entry:
    """A kernel, or a function that kernels call."""

    name: str
    parameters: list[Variable]
    results: list[Variable] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Such as `reqntid`, with their numbers."""
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[tuple[int, str], int] = field(default_factory=dict)
    branch_targets: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Module:
    entries: dict[str, Entry] = field(default_factory=dict)
    functions: dict[str, Entry] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)


UNMAPPED = 999_999
"""The file of an instruction in PTX that has no line information. Its line is then that of the PTX itself."""
_MAX_DEPTH = 256
# Where two parts of a pattern take the same characters, the first is possessive, or a refusal takes quadratic time.
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/|(/\*).*', re.DOTALL)  # one that never ends is refused
_TOP = re.compile(
    r"""\s*(?:
        \.(?:version\s+[\d.]+|target\s+\w+(?:\s*,\s*\w+)*|address_size\s+64|pragma\s+"[^"\n]*"\s*;)
      | \.file\s+(?P<file>\d{1,9})\s+"(?P<path>[^"\n]*)"(?:\s*,\s*\d+\s*,\s*\d+)?
      | \.section\s+[.\w]+\s*\{[^{}]*\}
      | (?:\.(?:visible|weak)\s+)?\.entry\s+(?P<entry>[\w$]++)\s*+(?:\((?P<parameters>[^()]*)\))?
        (?P<directives>[^{};]*)\{
      | (?:\.(?:visible|weak|extern)\s+)?\.func\b\s*+(?:\((?P<results>[^()]*)\)\s*+)?(?P<function>[\w$]++)\s*+
        (?:\((?P<arguments>[^()]*)\))?[^{};]*(?P<body>[{;])
      | (?P<variable>(?:\.(?:visible|weak|extern)\s+)?\.(?:shared|global|const)\s[^;]*);
    )""",
    re.VERBOSE,
)
_STATEMENT = re.compile(
    r"""\s*(?:
        \.loc\s+(?P<file>\d{1,9})\s+(?P<line>\d{1,9})\s+(?P<column>\d+)(?:\s*,\s*function_name\s+[\w$+]+\s*,\s*inlined_at(?:\s+\d+){3})?
      | (?P<brace>[{}])
      | \.pragma\s+"[^"\n]*"\s*;
      | (?P<label>[\w$%]+)\s*:(?!:)(?:\s*+\.branchtargets(?P<targets>[^;]*);)?
      | \.reg\s*(?:\.v(?P<vector>[24])\s*)?\.(?P<type>\w+)\s++(?P<names>[^;]*);
      | (?P<variable>\.(?:shared|local|param)\s[^;]*);
      | (?:@(?P<guard>!?[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*+)(?P<operands>[^;"]*);
    )""",
    re.VERBOSE,
)
_VARIABLE = re.compile(r"((?:\.[\w:]++\s*+(?:\d++\s++)?)++)([\w$%]++)((?:\s*\[\d*\])*+)\s*(?:=(.*))?", re.DOTALL)
_OPERAND = re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]|\([^()]*\)|[^,\s][^,]*")
_OFFSET = re.compile(r"(.*?\S)\s*+(?:\+\s*+(-?\s*+\w++)|(-\s*+\w++))?", re.DOTALL)


def integer(text: str) -> int | None:
    match = re.fullmatch(r"(-?)\s*(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?", text)
    if not match:
        return None
    digits = match[2]
    return int(match[1] + digits, 8 if digits[0] == "0" and digits.isdigit() else 0)


def type_bits(name: str) -> int | None:
    """The width of a type such as `u32`, `bf16x2` or `pred`, or None if it is no type."""
    match = re.fullmatch(r"(?:[busf]|bf|tf)(8|16|32|64|128)(x2)?", name)
    return int(match[1]) * (2 if match[2] else 1) if match else 1 if name == "pred" else None


def has_line_information(text: str) -> bool:
    return bool(re.search(r"\.loc\s", text))


def parse(text: str) -> Module:
    chains = read_chains(text)
    text = _COMMENT.sub(lambda match: match[1] or match[2] or " " + "\n" * match[0].count("\n"), text).rstrip()
    module, at, declared = Module(), 0, list[dict[str, tuple[int, int]]]()
    while at < len(text):
        match = _expect(_TOP, text, at)
        at = match.end()
        if match["file"]:
            module.files[int(match["file"])] = _unescaped(match["path"])
        elif match["variable"]:
            module.variables += _declared(match["variable"])
        elif match["entry"]:
            entry = module.entries[match["entry"]] = Entry(match["entry"], _variables(match["parameters"]))
            for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", match["directives"]):
                entry.directives[name] = tuple(map(int, re.findall(r"\d{1,9}", numbers)))
            at = _Body(entry, declared, chains).parse(text, at)
        elif match["body"] == "{":
            function = Entry(match["function"], _variables(match["arguments"]), _variables(match["results"]))
            module.functions[function.name] = function
            at = _Body(function, declared, chains).parse(text, at)
    return module


def _unescaped(path: str) -> str:
    data = re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), path.encode(errors="replace"))
    return data.decode(errors="replace")


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if match := pattern.match(text, at):
        return match
    raise PtxError(f"cannot parse the PTX at {text[at:].strip()[:80]!r}")


def _variables(text: str | None) -> list[Variable]:
    return [_variable(part) for part in (text or "").split(",") if part.strip()]


def _declared(text: str) -> list[Variable]:
    """A declaration with no initial value may name several variables."""
    first, *others = [text] if "=" in text else text.split(",")
    match = _VARIABLE.fullmatch(first.strip())
    return [_variable(each) for each in (first, *(f"{match[1] if match else ''} {name.strip()}" for name in others))]


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    words = re.findall(r"\.([\w:]+)", match[1]) if match else []
    spaces = [word for word in words if word in ("param", "shared", "local", "global", "const")]
    widths = [bits // 8 for word in words if (bits := type_bits(word) or 0) >= 8]
    if not match or not spaces or len(widths) != 1 or {"v2", "v4"} & set(words):
        raise PtxError(f"cannot parse the declaration {text.strip()[:80]!r}")
    size = widths[0]
    for extent in re.findall(r"\[(\d*)\]", match[3]):
        size = min(size * int(extent[:12] or 0), 1 << 32)
    # After .ptr, an alignment is that of the data pointed to.
    align = re.search(r"\.align\s+([1-9]\d{0,5})\s", match[1].split(".ptr")[0] + " ")
    values = [literal_bits(item, widths[0] * 8) for item in re.findall(r"[^\s,{}]+", match[4] or "")]
    if None in values or size > 1 << 24:
        raise PtxError(f"the variable {match[2]} is too large, or its initial value is not plain numbers")
    data = b"".join((value or 0).to_bytes(widths[0], "little") for value in values)
    alignment, scalar = int(align[1]) if align else widths[0], "" if match[3] else next(filter(type_bits, words))
    return Variable(spaces[0], match[2], size or len(data), alignment, "extern" in words, data, scalar)


def literal_bits(text: str, bits: int) -> int | None:
    """The bits of an integer or hexadecimal floating-point literal."""
    value = int(text[2:], 16) if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text) else integer(text)
    return None if value is None else value & ((1 << bits) - 1)


class _Body:
    """One function's statements. Inline assembly opens scopes with registers and labels of their own."""

    def __init__(self, entry: Entry, declared: list[dict[str, tuple[int, int]]], chains: dict[str, Calls]) -> None:
        self.entry, self.chains = entry, chains
        self.scopes: tuple[int, ...] = (len(declared),)
        self.declared = declared  # by the module's scopes: name or prefix -> (bits, count)
        declared.append({})
        self.resolved: dict[str, Operand] = {}

    def parse(self, text: str, at: int) -> int:
        mapped = has_line_information(text)
        file, line, lineless, calls = 0 if mapped else UNMAPPED, 0, False, Calls()
        ptx_line, counted = 1, 0
        while self.scopes:
            match = _expect(_STATEMENT, text, at)
            at = match.end()
            if match["opcode"]:
                ptx_line, counted = ptx_line + text.count("\n", counted, match.start("opcode")), match.start("opcode")
                operands = [self.operand(item.strip()) for item in _OPERAND.findall(match["operands"])]
                guard = self.operand(match["guard"]) if match["guard"] else None
                place = file, line if mapped else ptx_line, self.scopes, lineless, ptx_line, calls
                self.entry.instructions.append(Instruction(match["opcode"], operands, guard, *place))
            elif match["file"]:
                calls = self.chains.get(match["column"], ())
                if not (lineless := not int(match["line"])):
                    file, line = int(match["file"]), int(match["line"])
            elif match["targets"]:
                self.entry.branch_targets[match["label"]] = re.findall(r"[\w$%]+", match["targets"])
            elif match["label"]:
                self.entry.labels[self.scopes[-1], match["label"]] = len(self.entry.instructions)
            elif match["variable"]:
                self.entry.variables += _declared(match["variable"])
            elif match["names"] is not None:
                self.declare(match["type"], match["names"], int(match["vector"] or 0))
            elif match["brace"]:
                self.scopes = (*self.scopes, len(self.declared)) if match["brace"] == "{" else self.scopes[:-1]
                if len(self.scopes) > _MAX_DEPTH:
                    raise PtxError(f"the PTX nests its braces more than {_MAX_DEPTH} deep")
                self.declared.append({})
                self.resolved.clear()
        return at

    def declare(self, type_name: str, names: str, elements: int) -> None:
        self.resolved.clear()
        for name in names.split(","):
            match, bits = re.fullmatch(r"([\w$%]+)(?:<(\d{1,9})>)?", name.strip()), type_bits(type_name)
            if not match or not bits or (elements and match[2]):
                raise PtxError(f"cannot parse the register declaration .{type_name} {name.strip()[:80]}")
            for each in [f"{match[1]}.{axis}" for axis in "xyzw"[:elements]] or [match[1]]:
                self.declared[self.scopes[-1]][each] = (bits, int(match[2] or 0))

    def operand(self, text: str) -> Operand:
        if text not in self.resolved:
            self.resolved[text] = self.compound(text) or self.name(text)
        return self.resolved[text]

    def compound(self, text: str) -> Operand | None:
        if text.startswith("{") and text.endswith("}"):
            return Group(tuple(self.name(item.strip()) for item in text[1:-1].split(",")))
        if match := re.fullmatch(r"\[([^,{}]+),\s*\{([^{}]*)\}\s*\]", text):
            return TensorAddress(self.name(match[1].strip()), tuple(self.name(x.strip()) for x in match[2].split(",")))
        if text.startswith("[") and (match := _OFFSET.fullmatch(text[1:-1].strip())):
            offset = integer(match[2] or match[3] or "0")
            return None if offset is None else Address(self.name(match[1]), offset)
        if text.startswith("!"):
            return Negated(self.name(text[1:].strip()))
        return Group(tuple(self.name(item.strip()) for item in text.split("|"))) if "|" in text else None

    def name(self, text: str) -> Operand:
        prefix = text.rstrip("0123456789")
        for scope in reversed(self.scopes):
            declared = self.declared[scope]
            if text in declared and not declared[text][1]:
                return Register(text, scope, declared[text][0])
            if f"{text}.x" in declared:
                return Group(tuple(self.name(each) for axis in "xyzw" if (each := f"{text}.{axis}") in declared))
            if prefix != text and prefix in declared and int(text[len(prefix) :][:12]) < declared[prefix][1]:
                return Register(text, scope, declared[prefix][0])
        return Symbol(text)
