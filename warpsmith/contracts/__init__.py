"""What a target's contract.py is written with, and the numerical gate. Needs only torch, so it runs on a GPU node."""

from warpsmith.contracts.domain import Domain, Pool, Range
from warpsmith.contracts.spec import Buffer, Case, Write

__all__ = ["Buffer", "Case", "Domain", "Pool", "Range", "Write"]
