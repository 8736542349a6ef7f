"""out = silu(gate) * up. Replace it with your kernel; the model may edit this file and space.toml."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32

from warpsmith.kernels.helpers import load, store


@cute.jit
def launch(gate: cute.Pointer, up: cute.Pointer, out: cute.Pointer, cfg: Constexpr, stream: CUstream) -> None:
    """The pointers are the contract's buffers, by name. `cfg` has its dimensions and the parameters of space.toml."""
    blocks = cfg.rows * cfg.width // (cfg.threads * cfg.vector)
    silu_mul(gate, up, out, cfg).launch(grid=(blocks, 1, 1), block=(cfg.threads, 1, 1), stream=stream)


@cute.kernel
def silu_mul(gate: cute.Pointer, up: cute.Pointer, out: cute.Pointer, cfg: Constexpr) -> None:
    first = (cute.arch.block_idx()[0] * cfg.threads + cute.arch.thread_idx()[0]) * cfg.vector
    g, u = load(gate + first, cfg.vector).to(Float32), load(up + first, cfg.vector).to(Float32)
    store(out + first, g / (1.0 + cute.math.exp(-g)) * u)
