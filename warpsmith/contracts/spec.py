"""The vocabulary of a contract: buffers, cases and writes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast, get_args

import torch

from warpsmith.errors import unknown
from warpsmith.files import digest

Role = Literal["constant", "input", "output", "state", "settled_input", "settled_state", "scratch", "mailbox"]
Tensors = Mapping[str, torch.Tensor]
Values = Mapping[str, torch.Tensor | Callable[[], torch.Tensor]]
"""What `generate` gives. A function is called only if its value is needed."""
SENTINEL = -0x80000000
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Buffer:
    """One kernel argument in global memory. Before the PDL wait, only a constant or a settled one may be read.

    An input gets new values in each epoch, and an output is poisoned. State carries over, and so does
    scratch, which starts as zeros and is never checked. A mailbox is memory that every rank can write to. Two
    take turns, call by call, and each must start and end with SENTINEL in every 32-bit word. A settled input or
    state was last written several launches ago, so that no launch that still runs can be writing it.
    """

    name: str
    role: Role
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    """In elements. Contiguous if left out."""
    sharded: bool = False
    """Each rank has values of its own, and its tensors in the contract have the rank as a first dimension."""

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise ValueError(unknown("role", self.role, get_args(Role)))
        if not self.strides:
            object.__setattr__(self, "strides", tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))))

    @property
    def kind(self) -> Role:
        """Its role, settled or not."""
        return cast(Role, self.role.removeprefix("settled_"))

    @property
    def is_given(self) -> bool:
        """`generate` gives its values."""
        return self.kind in ("constant", "input", "state")

    @property
    def is_judged(self) -> bool:
        """Against the reference. The others belong to the kernel, and last from call to call."""
        return self.role not in ("scratch", "mailbox")

    @property
    def size_bytes(self) -> int:
        return (
            1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        ) * self.dtype.itemsize

    def copies(self, ranks: int) -> int:
        if self.kind in ("constant", "input") and not self.sharded:
            return 1
        return 2 * ranks if self.role == "mailbox" else ranks

    def view(self, storage: torch.Tensor) -> torch.Tensor:
        """The tensor that this buffer's bytes hold."""
        return storage.view(self.dtype).as_strided(self.shape, self.strides)

    def by_rank(self, elements: torch.Tensor) -> torch.Tensor:
        """From the flat elements of all its copies, with the copy as a first dimension."""
        pitch = self.size_bytes // self.dtype.itemsize
        return elements.as_strided((len(elements) // pitch, *self.shape), (pitch, *self.strides))

    def bits(self, copies: torch.Tensor) -> torch.Tensor:
        """Likewise from their bytes, as integers."""
        return self.by_rank(copies.view(BITS[self.dtype.itemsize]))

    def tensor(self, copies: torch.Tensor) -> torch.Tensor:
        """As the contract sees it, from the bytes of all its copies."""
        tensors = self.by_rank(copies.view(self.dtype))
        return tensors if self.sharded else tensors[0]


@dataclass(frozen=True)
class Case:
    name: str
    dims: Mapping[str, int]
    """Compile-time constants. `ranks` is the number of GPUs."""
    scalars: Mapping[str, Any] = field(default_factory=dict)
    """Run-time values, each an int, a float or a bool: strides, scales, and the sizes that one binary serves."""
    family: str = "normal"
    """Which kind of values the contract generates."""
    epochs: int = 1
    quick: bool = False
    timed: bool = False
    hidden: bool = False
    capture: str = ""
    """The tensors of captures/NAME.safetensors take the place of the generated values of their names."""
    moves: Sequence[str] = ()
    """Set by the evaluator: its calls are drawn from the domain, each where that move says. See draws.py."""
    drawn: Mapping[str, torch.Tensor] = field(default_factory=dict, compare=False)
    """Set for one such call: the values of the domain's ranges, which `buffers` and `generate` can build on."""
    seed: int | None = None
    """Set for a counterexample: it repeats the values and schedules that this gave."""
    axis: str = "rows"
    """The dimension or scalar that counts the rows, and so chooses the tuned configuration."""

    def seed_from(self, verdict_seed: int) -> int:
        """Its lowest bit is set if the first call's blocks run in order, as they do to be timed."""
        return int(digest(verdict_seed, self.name)[:15], 16) * 2 + self.timed if self.seed is None else self.seed

    @property
    def rows(self) -> int:
        return int({**self.scalars, **self.dims}[self.axis])

    @property
    def ranks(self) -> int:
        return self.dims.get("ranks", 1)


@dataclass(frozen=True)
class Write:
    """`buffer[index] = value`. Whatever no write covers must keep its bytes."""

    buffer: str
    value: torch.Tensor
    index: Any = ...
    group_dims: int = 1
    """The last this many dimensions form a row or head, which shares one error bound."""
    mask: torch.Tensor | None = None
    """Over the leading dimensions of `value` and of a tensor `index`: False where nothing is written."""
    sensitivity: torch.Tensor | None = None
    """Of the float64 version, in the shape of `value`: the usual effect of one allowed error that moves a whole row or
    head. The faithful version has a single draw of that error, which may be near zero by luck."""
    unspecified: torch.Tensor | None = None
    """Of the float64 version, in the shape of `value`: True where the kernel may write anything."""
    kept: torch.Tensor | None = None
    """Likewise: True where the buffer must keep its bits."""
