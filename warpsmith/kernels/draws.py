"""Random numbers that are a function of a seed and a place, so that any thread of any rank can make any of them.

They are the numbers that vLLM's samplers draw: MurmurHash3 for a token's Gumbel noise, and Philox for a uniform one.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32, Uint64

from warpsmith.kernels.tracing import at_call_site


def _halves(value: Int64 | Uint64) -> tuple[Uint32, Uint32]:
    return Uint32(value), Uint32(value >> 32)


def _rotated(word: Uint32, bits: int) -> Uint32:
    return word << Uint32(bits) | word >> Uint32(32 - bits)


def _absorbed(state: Uint32, word: Uint32) -> Uint32:
    scrambled = _rotated(word * Uint32(0xCC9E2D51), 15) * Uint32(0x1B873593)
    return _rotated(state ^ scrambled, 13) * Uint32(5) + Uint32(0xE6546B64)


@at_call_site
def step_seed(seed: Int64, step: Int32) -> Int64:
    """Each step of a speculation has a seed of its own."""
    return seed ^ Int64(step) << 32


@at_call_site
def noise_stream(seed: Int64, position: Int64) -> Uint32:
    """What all the tokens of one draw share: the hash of the seed and the position's low half."""
    state = Uint32(0)
    for word in (*_halves(seed), Uint32(position)):
        state = _absorbed(state, word)
    return state


@at_call_site
def exponential(stream: Uint32, token: Int32) -> Float32:
    """Among weights that are each divided by this noise, the largest is a draw in proportion to them."""
    word = _absorbed(stream, Uint32(token)) ^ Uint32(16)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ word >> Uint32(shift)) * Uint32(factor)
    word ^= word >> Uint32(16)
    # Both terms are exact, so (word + 1/2) / 2^32 is rounded once. The winners come from near 0, where FP32 is fine.
    share = Float32(word >> Uint32(8)) * 2**-24 + (Float32(word & Uint32(255)) + 0.5) * 2**-32
    return -cute.math.log1p(-cutlass.min(share, Float32(1 - 2**-24)))


@at_call_site
def gumbel(stream: Uint32, token: Int32) -> Float32:
    """The same draw, as noise to add to logits."""
    return -cute.math.log(exponential(stream, token))


@at_call_site
def uniform(seed: Int64, position: Int64) -> Float32:
    """In (0, 1), from 31 bits of Philox 4x32 with ten rounds."""
    (a, b), c, d, keys = _halves(position), Uint32(0), Uint32(0), _halves(seed)
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = _halves(Uint64(a) * 0xD2511F53), _halves(Uint64(c) * 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = keys[0] + Uint32(0x9E3779B9), keys[1] + Uint32(0xBB67AE85)
    signed = Int32(a)
    return Float32(cutlass.max(signed ^ signed >> 31, Int32(1))) * (2**-31 - 2**-55)
