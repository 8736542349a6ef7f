"""How the skinny GEMM of `gemm` shares out its work. It is plain Python, for the launcher."""

from typing import NamedTuple

from cuda.bindings.driver import CUstream

from warpsmith.kernels.launching import overlapped

SLAB = 64  # columns in the 128 bytes of a swizzled row
SHARED_KB = 216  # at most, which leaves room for small blocks of other launches
_HALF_SM_REGISTERS = 32768  # a block within these shares its SM with the next launch's
_SUM_REGISTERS = 96  # of a thread
_MOST_MMA_SYNC_ROWS = 16  # with more, `mma.sync` is slower than HBM on Blackwell


class Tile(NamedTuple):
    """A block's share of the product."""

    rows: int  # of x
    tokens: int  # the rows, padded to the tensor cores' 8
    m: int  # rows of the weight in a block
    split: int  # blocks of a cluster, which share out K
    m_warps: int
    k_warps: int  # each takes one slab of a stage
    steps: int
    stages: int
    threads: int
    held: int = 0  # steps whose weights wait in registers
    prefetched: int = 0  # steps beyond the ring, whose weights wait in the L2
    tensor_columns: int = 0  # of tensor memory, if it multiplies on tcgen05

    @property
    def stage_size(self) -> int:
        return self.k_warps * (self.m + self.tokens) * SLAB

    @property
    def held_x_size(self) -> int:
        return self.held * self.k_warps * self.tokens * SLAB

    @property
    def sum_pitch(self) -> int:
        return self.m + 4  # the padding spreads a fragment's tokens over the banks

    @property
    def part_size(self) -> int:
        """One warp's partial sums of the tokens that a block finishes."""
        return -(-self.rows // self.split) * self.sum_pitch

    @property
    def shared_bytes(self) -> int:
        return 2 * (self.stages * self.stage_size + self.held_x_size) + 4 * self.split * self.k_warps * self.part_size


def choose_tile(
    heights: list[int],
    k: int,
    rows: int,
    sms: int,
    split: int,
    ring_kb: int,
    held_registers: int = 0,
    prefetch_kb: int = 0,
    arch: str = "sm_90a",
) -> Tile:
    """The smallest tile that covers weights of these heights with one block to an SM. `split` is an upper limit.

    A block prefetches `prefetch_kb` beyond its ring. That pays only where it has long to wait for the launch before.
    With a Blackwell `arch`, many rows go to tcgen05.
    """
    while k % (SLAB * split):
        split //= 2
    m = next((m for m in range(16, 256, 16) if split * sum(-(-n // m) for n in heights) <= sms), 256)
    on_tcgen05 = arch != "sm_90a" and rows > _MOST_MMA_SYNC_ROWS
    tokens, slabs = 64 if on_tcgen05 else rows + -rows % 8, k // SLAB // split
    room = ring_kb * 8 // (m + tokens)  # in slabs
    m_warps, k_warps = (4, 1) if on_tcgen05 else _share_out(m // 16, tokens, slabs, room)
    steps = slabs // k_warps
    tile = Tile(rows, tokens, m, split, m_warps, k_warps, steps, 0, 32 * (m_warps * k_warps + 2))
    tile = tile._replace(tensor_columns=max(32, 1 << (m - 1).bit_length()) * on_tcgen05)
    # With many tokens, a held step's x would take the room that its weights leave.
    held = held_registers * m_warps // m if 2 * tokens < m and not on_tcgen05 else 0
    if slabs > 2 * room:  # a long stream overlaps the next launch's; the rest of a thread takes 32 registers
        held = min(held, max(0, _HALF_SM_REGISTERS // tile.threads - 32) * m_warps // m)
    left = SHARED_KB * 1024 - tile._replace(held=held).shared_bytes
    stages = min(steps, max(2, min(room // k_warps, left // (2 * tile.stage_size))))
    prefetched = min(steps - stages, prefetch_kb * 8 // (m * k_warps))
    return tile._replace(stages=stages, held=min(held, stages), prefetched=prefetched)


def _share_out(m_tiles: int, tokens: int, slabs: int, room: int) -> tuple[int, int]:
    """Warps along the weight's rows and along K. The first each read all of x, and the second need larger stages."""
    choices = [w for w in range(1, 17) if m_tiles % w == 0 and m_tiles // w * tokens // 2 <= _SUM_REGISTERS]
    few, streams = tokens <= 16, slabs > 2 * room
    # A long stream wants small stages, so its warps share out the rows.
    m_warps = max(w for w in choices if w <= max(11, choices[0])) if few and streams else choices[0]
    most = max(1, min((8 if few else 4) // m_warps, room // 3))
    k_warps = max(w for w in range(1, most + 1) if slabs % w == 0)
    # Each of the SM's four schedulers should have a warp.
    return next((w for w in choices if m_warps <= w and 4 <= w * k_warps <= 10), m_warps), k_warps


def launch_options(tile: Tile, tiles: int, stream: CUstream) -> dict[str, object]:
    """For `.launch`: a grid of (tile.split, tiles), under PDL."""
    return overlapped((tile.split, tiles, 1), tile.threads, stream, tile.split)
