"""Our MLA core for one of vLLM's layers, and a made-up cache to try it on."""

from typing import Any, NamedTuple

import torch

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.dispatcher import Dispatcher, KernelCall, Scratch
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import MLA
from warpsmith.models.kimi_k3.shapes import ENTRY, EPS, HIDDEN, KV_RANK, PAGE, Q_RANK, QUERY
from warpsmith.models.kimi_k3.vllm.weights import input_projection, misfit

Tensor = torch.Tensor
MOST_SPLITS = 160
_TRIAL_CONTEXT, _TRIAL_TOKENS, _ALL_LAYERS_TOKENS, _E4M3_MAX = 1 << 15, 1 << 18, 1 << 20, 448


class Indices(NamedTuple):
    slots: Tensor
    table: Tensor
    lengths: Tensor

    def fit(self, step: DecodeStep) -> bool:
        wanted = (torch.int64, step.rows), (torch.int32, step.requests), (torch.int32, step.requests)
        return all(
            each.dtype == dtype and len(each) >= count for each, (dtype, count) in zip(self, wanted, strict=True)
        )


def scratch_of(step: DecodeStep, heads: int) -> Scratch:
    """That the drafter's attention has too."""
    return {
        "q": (torch.bfloat16, (step.rows, heads * QUERY)),
        "absorbed": (torch.bfloat16, (step.rows, heads * KV_RANK)),
        "partial": (torch.float32, (MOST_SPLITS, step.tokens * heads, KV_RANK + 4)),
    }


class Core:
    def __init__(self, dispatcher: Dispatcher[Deployment], attention: Any) -> None:
        self._dispatcher, self._attention = dispatcher, attention
        self._derived = self._derive()

    def refresh(self) -> None:
        """After a weight reload. In place, since the captured graphs hold these addresses."""
        for name, fresh in self._derive().items():
            self._derived[name].copy_(fresh)

    def call(
        self,
        step: DecodeStep,
        projected: Tensor,
        out: Tensor,
        cache: Tensor,
        slots: Tensor,
        table: Tensor,
        lengths: Tensor,
    ) -> KernelCall | None:
        dims, indices = self._dispatcher.deployment.mla_dims(step), Indices(slots, table, lengths)
        if not (indices.fit(step) and projected.is_contiguous() and out.is_contiguous()):
            return None
        widths = {"q_a": Q_RANK, "merged": dims["heads"] * KV_RANK}
        scratch = {name: (torch.bfloat16, (step.rows, width)) for name, width in widths.items()}
        tensors = {"projected": projected, "out": out, "cache": cache, **indices._asdict(), **self.weights()}
        tensors |= self._dispatcher.scratch(step, MLA, {**scratch, **scratch_of(step, dims["heads"])}, out.device)
        return KernelCall(MLA, dims, tensors, {"pages": table.stride(0)})

    def weights(self) -> dict[str, Tensor]:
        attention = self._attention
        norms = {"q_norm": attention.q_a_layernorm.weight, "kv_norm": attention.kv_a_layernorm.weight}
        return {**norms, "w_qb": attention.q_b_proj.weight, **self._derived}

    def _derive(self) -> dict[str, Tensor]:
        attention = self._attention
        return {
            "w_uk": attention.W_UK_T.detach().mT.clone(memory_format=torch.contiguous_format),
            "w_uv": attention.W_UV.detach().mT.clone(memory_format=torch.contiguous_format),
            "cache_scale": torch.tensor([attention._k_scale_float], dtype=torch.float32, device=attention.W_UV.device),
        }


def obstacle(attention: Any, *, rotates: bool = False) -> str | None:
    """Why this layer, with the cache that is bound to it, is outside the contract."""
    cache, heads = attention.kv_cache, attention.num_local_heads
    problems = {
        "decode context parallelism": attention.dcp_world_size > 1,
        "rotary embedding": attention.rotary_emb is not None and not rotates,
        "a cache in E5M2": attention.kv_cache_dtype == "fp8_e5m2",
        f"an MLA cache in {cache.dtype}": cache.dtype not in (torch.uint8, torch.float8_e4m3fn),
        f"an MLA cache with pages of {tuple(cache.shape[1:])}": cache.shape[1:] != (PAGE, ENTRY),
        "an MLA cache with gaps": not cache.is_contiguous(),
    }
    problem = next((f"{problem} is not verified" for problem, present in problems.items() if present), None)
    return problem or misfit("q_b_proj", attention.q_b_proj.weight, heads * QUERY, Q_RANK)


def projected_tokens(layer: Any, count: int, rng: torch.Generator) -> Tensor:
    """What this layer's own norm and input projection make of random tokens."""
    weight = input_projection(layer.self_attn)
    normed = torch.randn(count, HIDDEN, generator=rng).to(weight) * layer.input_layernorm.weight
    return normed.to(weight.dtype) @ weight.T


def cache_entries(layer: Any, count: int, rng: torch.Generator) -> Tensor:
    """As the layer would store them. Larger ones would sharpen the softmax, which magnifies each rounding to FP8."""
    attention = layer.self_attn
    latent, unrotated = projected_tokens(layer, count, rng)[:, Q_RANK : Q_RANK + ENTRY].float().split(KV_RANK, 1)
    normed = torch.nn.functional.rms_norm(latent, (KV_RANK,), attention.kv_a_layernorm.weight.float(), EPS)
    entries = torch.cat([normed, unrotated], 1) / attention._k_scale_float
    return entries.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


class TrialCache:
    """A cache like a layer's bound one in memory of its own, with requests of one length, and their metadata.

    The caches of the `layers` that take part in one trial have the same metadata.
    """

    def __init__(self, layer: Any, step: DecodeStep, max_context: int, layers: int = 1) -> None:
        bound = layer.self_attn.kv_cache
        rng, device = torch.Generator().manual_seed(step.rows), bound.device
        tokens = min(_TRIAL_TOKENS, _ALL_LAYERS_TOKENS // layers)
        length = max(step.tokens, min(max_context, _TRIAL_CONTEXT, tokens // step.requests))
        pages = -(-length // (2 * PAGE)) * 2  # vLLM's tables cover whole blocks of 128 tokens
        table = 1 + torch.randperm(step.requests * pages, generator=rng).view(step.requests, pages)
        positions = torch.arange(length - step.tokens, length)
        self.length, self.positions = length, positions.repeat(step.requests).to(device)
        self.slots = (table[:, positions // PAGE] * PAGE + positions % PAGE).flatten().to(device)
        self.table = table.to(device, torch.int32)
        self.lengths = torch.full((step.requests,), length, dtype=torch.int32, device=device)
        entries = cache_entries(layer, min(1021, step.requests * length), rng).view(torch.uint8)
        chosen = torch.randint(len(entries), (1 + table.numel(), PAGE), generator=rng).to(device)
        self._bytes = entries[chosen]
        self.cache = self._bytes.view(bound.dtype)

    def reset(self) -> None:
        self._bytes.view(-1, ENTRY).index_fill_(0, self.slots, 0)

    def new_entries(self) -> Tensor:
        return self._bytes.view(-1, ENTRY)[self.slots].view(torch.float8_e4m3fn).float()
