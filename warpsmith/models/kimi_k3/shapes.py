"""Kimi K3's sizes. Kernels, contracts and the vLLM seams all take them from here, so it imports nothing."""

HIDDEN = 7168
VOCABULARY = 163840
EPS = 1e-5
"""Of every RMSNorm."""
MAX_ROWS = 64
"""Tokens in the largest decode step that our kernels take."""

KDA_LAYERS, MLA_LAYERS = 69, 24
NUM_LAYERS = KDA_LAYERS + MLA_LAYERS
LAYERS_PER_BLOCK = 12
SAVED_BLOCKS = 8
"""Each block of layers saves one residual, and an attention residual (AttnRes) mixes those saved so far."""
TYPICAL_BLOCKS = 4
"""Where a step is timed, a layer with that many stands for all."""

HEADS = 96
"""Of both kinds of attention."""
KDA_DIM = 128
"""Of a KDA key and value, and the rank of its decay projection."""

Q_RANK, KV_RANK, ROPE, NOPE, VALUE = 1536, 512, 64, 128, 128
"""Of MLA: its two latents, the two parts of a head's query, and a head's value."""
QUERY = NOPE + ROPE
ENTRY = KV_RANK + ROPE
"""A token in MLA's cache."""
PAGE = 64
"""Tokens in a page of that cache."""

EXPERTS, TOP = 896, 16
"""Routed experts, and how many of them a token takes."""
LATENT = 3584
"""The width that the routed experts work in."""
EXPERT_WIDTH, SHARED_EXPERTS = 3072, 2
TAIL_COUNTERS = 128
"""Words of scratch in which the blocks of `moe_tail` count each other."""
DENSE_WIDTH = 33792
"""Of the first layer's MLP."""

DRAFT_LAYERS, DRAFT_HEADS, DRAFT_WIDTH, DRAFT_TAPS, MARKOV_RANK = 5, 64, 14336, 5, 256
"""Of the DSpark drafter: its dense MLA layers, the target's layers that it reads, and its Markov head."""
MOST_DRAFTS, MOST_DRAFTING = 7, 8
"""Drafts of a request, and requests of a step, that our kernels draw and verify."""
BLOCK, STANDARD, SYNTHETIC = range(3)
"""vLLM's methods of rejecting drafts, as `verify` numbers them."""


def kda_projection_width(heads: int) -> int:
    """Of a rank's fused input projection: q, k, v and gate, the decay's low rank, and beta padded to 16."""
    return 4 * KDA_DIM * heads + KDA_DIM + heads + -heads % 16


def mla_projection_width(heads: int) -> int:
    """Likewise: the query's latent, the cache entry and the output gate."""
    return Q_RANK + ENTRY + VALUE * heads


def routes(rows: int, distinct: int) -> list[list[int]]:
    """The experts of each row, in a step that touches `distinct` of them."""
    return [[(row * TOP + slot) % distinct * 5 % EXPERTS for slot in range(TOP)] for row in range(rows)]
