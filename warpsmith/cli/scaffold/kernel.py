"""out = silu(gate) * up. Replace it with your kernel; the model may edit this file and space.toml."""

from typing import Protocol

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32
from cutlass.cute import Pointer

from warpsmith.kernels.helpers import load, store


class Config(Protocol):
    """The contract's dimensions and the parameters of space.toml. All are compile-time constants."""

    rows: int
    width: int
    threads: int
    vector: int


@cute.jit
def launch(gate: Pointer, up: Pointer, out: Pointer, cfg: Constexpr[Config], stream: CUstream) -> None:
    """The pointers are the contract's buffers, by name."""
    blocks = cfg.rows * cfg.width // (cfg.threads * cfg.vector)
    silu_mul(gate, up, out, cfg).launch(grid=(blocks, 1, 1), block=(cfg.threads, 1, 1), stream=stream)


@cute.kernel
def silu_mul(gate: Pointer, up: Pointer, out: Pointer, cfg: Constexpr[Config]) -> None:
    # Neighbouring threads take neighbouring vectors, so a warp's accesses coalesce.
    first = (cute.arch.block_idx()[0] * cfg.threads + cute.arch.thread_idx()[0]) * cfg.vector
    rGate, rUp = load(gate + first, cfg.vector).to(Float32), load(up + first, cfg.vector).to(Float32)
    store(out + first, rGate / (1.0 + cute.math.exp(-rGate)) * rUp)
