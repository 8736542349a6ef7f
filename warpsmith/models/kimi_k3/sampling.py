"""vLLM's random numbers, and the requests' sampling state, for the contracts that draw tokens."""

from collections.abc import Sequence

import numpy as np
import torch

from warpsmith.contracts import Buffer, Case, Pool, Range
from warpsmith.models.kimi_k3.shapes import MOST_DRAFTS, VOCABULARY

DRAFT_SALT = 1 << 30
"""Added to a draft's position, so that its noise is not that of its verification."""
_MOST_CACHED = 4096 * MOST_DRAFTS * VOCABULARY
"""Draft logits of the requests that a server keeps: more than 2^32."""
LAST_POSITION = 1 << 20
TEMPERATURES = (1.0, 0.0, 0.6, 1.0, 0.01, 2.0)
STATE_RANGES = {"temperatures": Range(0.01, 2.0, empty=[0]), "seeds": Range(-(1 << 63), (1 << 63) - 1)}


def _words(*values: torch.Tensor) -> Sequence[np.ndarray]:
    """The low 32 bits of each, in one shape."""
    return np.broadcast_arrays(*(np.atleast_1d(each.cpu().numpy()).astype(np.uint32) for each in values))


def step_seeds(seeds: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return seeds ^ steps << 32


def gumbel(seeds: torch.Tensor, positions: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """In float64, with the tokens as one more dimension. The hash is MurmurHash3 of four words, with the seed 0."""

    def rotated(word: np.ndarray, bits: int) -> np.ndarray:
        return word << bits | word >> 32 - bits

    prefix = [each[..., None] for each in _words(seeds, seeds >> 32, positions)]
    state = np.zeros(1, np.uint32)
    for word in (*prefix, np.arange(vocabulary, dtype=np.uint32)):
        state = rotated(state ^ rotated(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor
    share = ((torch.from_numpy((state ^ state >> 16).astype(np.float64)) + 0.5) / 2**32).float().clamp(max=1 - 2**-24)
    return -(-(-share.to(seeds.device, torch.float64)).log1p()).log()


def uniform(seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Triton's `rand`, kept above 0: the first word of Philox 4x32 with ten rounds, folded to 31 bits."""
    a, b, *keys = _words(positions, positions >> 32, seeds, seeds >> 32)
    c = d = np.zeros_like(a)
    for _ in range(10):
        first, second = a.astype(np.uint64) * 0xD2511F53, c.astype(np.uint64) * 0xCD9E8D57
        products = second >> 32, second, first >> 32, first
        high_c, low_c, high_a, low_a = (each.astype(np.uint32) for each in products)
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85]
    signed = torch.from_numpy(a.astype(np.int32))
    return ((signed ^ signed >> 31).clamp(min=1).float() * (2**-31 - 2**-55)).to(seeds.device, torch.float64)


def state_pool(drafts: int, vocabulary: int) -> Pool:
    """A smaller shape has more slots, so that its offsets grow as large."""
    return Pool(["cache", "temperatures", "seeds"], _MOST_CACHED // (drafts * vocabulary), {"slots": 1})


def state_buffers(slots: int) -> list[Buffer]:
    return [
        Buffer("temperatures", "settled_input", torch.float32, (slots,)),
        Buffer("seeds", "settled_input", torch.int64, (slots,)),
    ]


def state_values(case: Case, slots: int, rng: torch.Generator) -> dict[str, torch.Tensor]:
    """Unless they are drawn, the temperatures are all 1 in the family "normal", and all 0 in "ties"."""
    turns = (torch.arange(slots) + torch.randint(len(TEMPERATURES), (1,), generator=rng)) % len(TEMPERATURES)
    turns *= case.family != "normal"
    return {
        "temperatures": case.drawn.get("temperatures", torch.tensor(TEMPERATURES)[turns] * (case.family != "ties")),
        "seeds": torch.randint(-(1 << 63), (1 << 63) - 1, (slots,), generator=rng),
    }
