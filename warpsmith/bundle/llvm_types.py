"""The types of MLIR's LLVM dialect, and where their members lie in memory."""

import re
from dataclasses import dataclass
from functools import cache, cached_property


@dataclass(frozen=True)
class Scalar:
    bits: int
    is_float: bool = False

    @property
    def size(self) -> int:
        return -(-self.bits // 8)

    alignment = size


@dataclass(frozen=True)
class Aggregate:
    members: tuple["Type", ...]
    packed: bool = False
    is_vector: bool = False

    @cached_property
    def alignment(self) -> int:
        if self.is_vector:
            return 1 << (self.offsets[-1] - 1).bit_length()
        return 1 if self.packed else max((member.alignment for member in self.members), default=1)

    @cached_property
    def offsets(self) -> list[int]:
        """Of each member, and of their end."""
        offsets, end = [], 0
        for member in self.members:
            offsets.append(end if self.packed else end + -end % member.alignment)
            end = offsets[-1] + member.size
        return [*offsets, end]

    @cached_property
    def size(self) -> int:
        return self.offsets[-1] + -self.offsets[-1] % self.alignment


Type = Scalar | Aggregate


@cache
def parse_type(text: str) -> Type:
    tokens = re.findall(r"ptr|struct|array|vector|packed|[if]\d+|\d+(?= ?x)|\)", re.sub(r'"[^"]*"', "", text))
    return _take(tokens[::-1])


def _take(tokens: list[str]) -> Type:
    match token := tokens.pop():
        case "ptr":
            return Scalar(64)
        case "array" | "vector":
            count = int(tokens.pop())
            return Aggregate((_take(tokens),) * count, is_vector=token == "vector")
        case "struct":
            members, packed = [], tokens[-1] == "packed" and bool(tokens.pop())
            while tokens[-1] != ")":
                members.append(_take(tokens))
            tokens.pop()
            return Aggregate(tuple(members), packed)
    return Scalar(int(token[1:]), is_float=token[0] == "f")


def leaves(kind: Type, offset: int = 0) -> list[tuple[int, Scalar]]:
    """Its scalars in order, each with its offset."""
    if isinstance(kind, Scalar):
        return [(offset, kind)]
    return [
        leaf for member, at in zip(kind.members, kind.offsets, strict=False) for leaf in leaves(member, offset + at)
    ]
