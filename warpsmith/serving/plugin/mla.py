"""Our MLA core for one of vLLM's layers, and a made-up cache to try it on."""

from typing import Any

import torch

from warpsmith.serving.deployment import MLA, Step
from warpsmith.serving.plugin.board import Board, Call
from warpsmith.serving.plugin.weights import misfit

Tensor = torch.Tensor
PAGE, ENTRY, LATENT, Q_RANK, MOST_SPLITS = 64, 576, 512, 1536, 160
_TRIAL_CONTEXT, _TRIAL_TOKENS = 1 << 15, 1 << 18


class Core:
    def __init__(self, board: Board, attention: Any) -> None:
        self._board, self._attention = board, attention
        self._derived = self._derive()

    def refresh(self) -> None:
        """After a weight reload. In place, since the captured graphs hold these addresses."""
        for name, fresh in self._derive().items():
            self._derived[name].copy_(fresh)

    def call(
        self, step: Step, projected: Tensor, out: Tensor, cache: Tensor, slots: Tensor, table: Tensor, lengths: Tensor
    ) -> Call | None:
        attention, dims = self._attention, self._board.deployment.mla_dims(step)
        indices = (
            (slots, torch.int64, step.rows),
            (table, torch.int32, step.requests),
            (lengths, torch.int32, step.requests),
        )
        indices_fit = all(each.dtype == dtype and len(each) >= count for each, dtype, count in indices)
        if not (indices_fit and projected.is_contiguous() and out.is_contiguous()):
            return None
        heads = dims["heads"]
        widths = {"q_a": Q_RANK, "q": heads * 192, "absorbed": heads * LATENT, "merged": heads * LATENT}
        scratch: dict[str, Any] = {name: (torch.bfloat16, (step.rows, width)) for name, width in widths.items()}
        scratch["partial"] = torch.float32, (MOST_SPLITS, step.tokens * heads, LATENT + 4)
        tensors = {
            "projected": projected, "out": out, "cache": cache, "slots": slots, "table": table, "lengths": lengths,
            "q_norm": attention.q_a_layernorm.weight, "kv_norm": attention.kv_a_layernorm.weight,
            "w_qb": attention.q_b_proj.weight, **self._derived, **self._board.scratch(step, MLA, scratch, out.device),
        }  # fmt: skip
        return Call(MLA, dims, tensors, {"pages": table.stride(0)})

    def _derive(self) -> dict[str, Tensor]:
        attention = self._attention
        return {
            "w_uk": attention.W_UK_T.detach().mT.clone(memory_format=torch.contiguous_format),
            "w_uv": attention.W_UV.detach().mT.clone(memory_format=torch.contiguous_format),
            "cache_scale": torch.tensor([attention._k_scale_float], dtype=torch.float32, device=attention.W_UV.device),
        }


def obstacle(attention: Any) -> str | None:
    """Why this layer, with the cache that is bound to it, is outside the contract."""
    cache, heads = attention.kv_cache, attention.num_local_heads
    problems = {
        "decode context parallelism": attention.dcp_world_size > 1,
        "rotary embedding": attention.rotary_emb is not None,
        f"an MLA cache in {cache.dtype}": cache.dtype not in (torch.uint8, torch.float8_e4m3fn),
        f"an MLA cache with pages of {tuple(cache.shape[1:])}": cache.shape[1:] != (PAGE, ENTRY),
        "an MLA cache with gaps": not cache.is_contiguous(),
    }
    problem = next((f"{problem} is not verified" for problem, present in problems.items() if present), None)
    return problem or misfit("q_b_proj", attention.q_b_proj.weight, heads * 192, Q_RANK)


class Twin:
    """A cache like the bound one in memory of its own, with requests of one length, and their metadata."""

    def __init__(self, bound: Tensor, step: Step, max_context: int) -> None:
        rng, device = torch.Generator().manual_seed(step.rows), bound.device
        length = max(step.tokens, min(max_context, _TRIAL_CONTEXT, _TRIAL_TOKENS // step.requests))
        pages = -(-length // (2 * PAGE)) * 2  # vLLM's tables cover whole blocks of 128 tokens
        table = 1 + torch.randperm(step.requests * pages, generator=rng).view(step.requests, pages)
        positions = torch.arange(length - step.tokens, length)
        self.slots = (table[:, positions // PAGE] * PAGE + positions % PAGE).flatten().to(device)
        self.table = table.to(device, torch.int32)
        self.lengths = torch.full((step.requests,), length, dtype=torch.int32, device=device)
        entries = torch.randn(1021, ENTRY, generator=rng).to(torch.float8_e4m3fn).view(torch.uint8).to(device)
        chosen = torch.randint(len(entries), (1 + table.numel(), PAGE), generator=rng).to(device)
        self._bytes = entries[chosen]
        self.cache = self._bytes.view(bound.dtype)

    def reset(self) -> None:
        self._bytes.view(-1, ENTRY).index_fill_(0, self.slots, 0)

    def new_entries(self) -> Tensor:
        return self._bytes.view(-1, ENTRY)[self.slots].view(torch.float8_e4m3fn).float()
