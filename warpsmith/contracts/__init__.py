"""What a target's contract.py is written with, and the numerical gate. Needs only torch, so it runs on a GPU node."""

from warpsmith.contracts.axes import PER_WORKLOAD, Slots
from warpsmith.contracts.domain import Domain, Pool, Range
from warpsmith.contracts.operator import Definition, Operator, Scalar, Tensor
from warpsmith.contracts.spec import Buffer, Case, Write
from warpsmith.contracts.values import (
    Between,
    Bits,
    Into,
    Normal,
    Offsets,
    Positions,
    Probabilities,
    Recorded,
    Requests,
    Routes,
    Uniform,
)

__all__ = [
    "PER_WORKLOAD", "Between", "Bits", "Buffer", "Case", "Definition", "Domain", "Into", "Normal", "Offsets",
    "Operator", "Pool", "Positions", "Probabilities", "Range", "Recorded", "Requests", "Routes", "Scalar", "Slots",
    "Tensor", "Uniform", "Write",
]  # fmt: skip
