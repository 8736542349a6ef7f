"""The DSpark drafter: Markov sampling, its collectives, and the kernels around its attention."""

import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from support import (
    BF16,
    DEVICE,
    F32,
    FP8,
    HIDDEN,
    I32,
    I64,
    Ranks,
    case,
    close,
    empty,
    equal,
    ints,
    is_armed,
    layer,
    linear,
    main,
    normal,
    rms_norm,
    stand_in,
    upstream,
    weight,
    zeros,
)
from torch import Tensor

VOCABULARY, RANK, STEPS = 1024, 256, 2
SLOTS, TEMPERATURES, SEEDS = [2, 0, 1], [0.0, 1.0, 0.7], [11, 5 << 40, -3]
"""Each request's state slot; the rest are by slot."""


def murmur3(words: list[np.ndarray]) -> np.ndarray:
    """MurmurHash3 x86_32 with seed 0."""

    def rotated(value: np.ndarray, bits: int) -> np.ndarray:
        return value << np.uint32(bits) | value >> np.uint32(32 - bits)

    state = np.zeros_like(words[0])
    for word in words:
        state = rotated(state ^ rotated(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state ^= 4 * len(words)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    return state


def gumbel(seed: int, step: int, position: int) -> Tensor:
    key = [seed, seed >> 32 ^ step, position - 1 + (1 << 30)]
    words = [np.full(VOCABULARY, each % (1 << 32), np.uint32) for each in key]
    uniform = (murmur3([*words, np.arange(VOCABULARY, dtype=np.uint32)]) + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


class Draft:
    def __init__(self) -> None:
        self.embedding, self.head = normal(VOCABULARY, RANK), weight(VOCABULARY, RANK)
        self.base = normal(len(SLOTS), STEPS, VOCABULARY)
        self.anchors, self.positions = [7, 900, 33], 100 + torch.arange(len(SLOTS) * STEPS).view(-1, STEPS)

    def speculator(self) -> SimpleNamespace:
        return SimpleNamespace(
            sample_idx_mapping=ints(SLOTS).repeat_interleave(STEPS),
            sample_pos=self.positions.flatten().cuda(),
            seeds=ints(SEEDS, I64),
            temperature=ints(TEMPERATURES, F32),
            input_buffers=SimpleNamespace(input_ids=ints(self.anchors)),
            _anchor_idx=ints([0, 1, 2], I64),
            draft_logits=SimpleNamespace(values=empty(*self.base.shape), row_mapping=None),
            draft_tokens=zeros(len(SLOTS), STEPS, dtype=I64),
        )

    def check(self, speculator: SimpleNamespace) -> None:
        tokens, cache = speculator.draft_tokens.tolist(), speculator.draft_logits.values.cpu()
        for request, slot in enumerate(SLOTS):
            for step, previous in enumerate([self.anchors[request], *tokens[request][:-1]]):
                keys = cache[slot, step].double()
                close("the logits", keys, self.base[request, step] + linear(self.embedding[previous], self.head))
                if TEMPERATURES[slot]:
                    keys = keys / TEMPERATURES[slot] + gumbel(SEEDS[slot], step, int(self.positions[request, step]))
                assert tokens[request][step] == keys.argmax(), f"request {request} drew another token at step {step}"


@case("markov_hashing", False)
@case("markov", True)
def markov(noise_ahead: bool) -> None:
    draft = Draft()
    speculator = draft.speculator()
    sampler = upstream("drafter.markov").FusedMarkov(VOCABULARY, RANK, len(SLOTS), DEVICE, False)
    noise = sampler.fork_noise(speculator, len(SLOTS), STEPS) if noise_ahead else None
    if noise_ahead:
        sampler.join()
    sampler.run(speculator, len(SLOTS), draft.base.cuda(), draft.embedding.cuda(), draft.head.cuda(), noise)
    draft.check(speculator)


@case("markov_sharded")
def markov_sharded() -> None:
    ranks, draft = Ranks(2), Draft()
    links = [upstream("drafter.comm").DrafterComm(None, DEVICE, 2, rank, VOCABULARY // 2) for rank in ranks]
    samplers = [upstream("drafter.markov").ShardedMarkov(links[rank], VOCABULARY, len(SLOTS), DEVICE) for rank in ranks]
    speculators, weights = [draft.speculator() for _ in ranks], (draft.embedding.cuda(), draft.head.cuda())
    shards = [each.contiguous().cuda() for each in draft.base.flatten(0, 1).chunk(2, -1)]
    for rank in ranks:
        noise = samplers[rank].fork_noise(speculators[rank], len(SLOTS), STEPS)
        samplers[rank].join()
        samplers[rank].run(speculators[rank], len(SLOTS), shards[rank], *weights, noise)
    for each in speculators:
        draft.check(each)


@case("drafter_collectives")
def collectives(tp: int = 2, rows: int = 3, epochs: int = 3) -> None:
    ranks, gain, parts = Ranks(tp), normal(HIDDEN), normal(tp, epochs, rows, HIDDEN)
    links = [upstream("drafter.comm").DrafterComm(None, DEVICE, tp, rank) for rank in ranks]
    norm, on_gpu, context = layer(gain, variance_epsilon=1e-5), parts.cuda(), normal(rows, HIDDEN)
    shards, normed, gathered = [each.contiguous().cuda() for each in context.chunk(tp, -1)], {}, []
    for rank in ranks:
        gathered.append(links[rank].gather_context(shards[rank]))
        residual = None
        for epoch in range(epochs):
            normed[rank, epoch], residual = links[rank].ar_norm(on_gpu[rank, epoch], residual, norm, epoch % 2)
    expected = torch.zeros(rows, HIDDEN, dtype=BF16)
    for epoch in range(epochs):
        expected += parts[:, epoch].float().sum(0).to(BF16)
        for rank in range(tp):
            close("the norm", normed[rank, epoch], rms_norm(expected, gain, 1e-5))
    for link, row in zip(links, gathered, strict=True):
        equal("the context", row, context)
        is_armed("the mailbox", link.ar.buffer)


@case("drafter_tiers")
def tiers(rows: int = 40, split: int = 4, pairs: int = 8) -> None:
    """Of the longest few requests, those with more than a pair of blocks' share of the keys get their own launch."""
    attention, lengths = upstream("drafter.attention"), 10 + torch.randperm(rows).int()
    lengths[[31, 6]] = torch.tensor([5000, 3000], dtype=I32)
    table = torch.randint(1000, (rows, 24), dtype=I32)
    found = attention._balanced_tables(None, table.cuda(), lengths.cuda(), 2 * lengths.cuda(), split, pairs)
    targets, rest, tier_table, tier_lengths, tier_totals = found
    longest = lengths.topk(split)
    moved = longest.values * pairs > lengths.sum()
    equal("the targets", targets, longest.indices.where(moved, rows))
    equal("the rest", rest, lengths.index_fill(0, longest.indices[moved], 0))
    equal("the lengths", tier_lengths, longest.values * moved)
    equal("the totals", tier_totals, 2 * longest.values)
    attention._row_copy(tier_table, back := zeros(*table.shape), targets, rows, gather=False)
    equal("the pages", back, table * (rest.cpu() == 0)[:, None])


@case("drafter_merge_context_parallel", 2, 1)
@case("drafter_merge", 1, 0)
def merge(world: int, rank: int, tokens: int = 3, heads: int = 8) -> None:
    """Adds a block's own keys to the attention over its context. FlashInfer computes that, so here torch does."""
    attention, contexts, scale = upstream("drafter.attention"), [63 * world, 0], 0.06
    query, cache, table = normal(2, tokens, heads, 576, dtype=FP8), normal(4, 64, 576, dtype=FP8), [[3, 1], [0, 2]]

    def attend(with_block: bool) -> tuple[Tensor, Tensor]:
        outputs, sums = [], []
        for request, context in enumerate(contexts):
            keys = cache.float()[table[request]].flatten(0, 1)
            ends = context + with_block * (1 + torch.arange(tokens)[:, None, None])
            scores = scale * query[request].float() @ keys.T
            scores = scores.masked_fill(rank + world * torch.arange(len(keys)) >= ends, -math.inf)
            outputs.append(0.5 * scores.softmax(-1).nan_to_num() @ keys[:, :512])
            sums.append(scores.logsumexp(-1))
        return torch.cat(outputs), torch.cat(sums)

    (before, sums_before), (expected, expected_sums) = attend(False), attend(True)
    operands = query.flatten(0, 1).cuda(), cache.cuda(), ints(table)
    partial = before.to(BF16).cuda(), sums_before.cuda()
    if world > 1:
        out, sums = attention.dcp_causal_block_merge(
            *operands, ints(contexts), *partial, tokens, world, rank, scale, 0.5
        )
        close("the logarithms", sums, expected_sums, 1e-4)
    else:
        stand_in("vllm.v1.attention.backends.mla.flashinfer_mla")
        sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
        with mock.patch.object(attention, "folded_decode", return_value=partial):
            out, _ = attention.causal_folded_decode(
                *operands, ints(contexts) + tokens, 128, tokens, bmm1_scale=scale, bmm2_scale=0.5, **sizes
            )
    close("the output", out, expected)


if __name__ == "__main__":
    main()
