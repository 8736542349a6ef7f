"""Our KDA core for one of vLLM's layers, and made-up caches to try it on. Both decode paths share these."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from warpsmith.export.runtime.deployment import MAX_ROWS, DecodeStep
from warpsmith.export.runtime.dispatcher import Dispatcher, KernelCall
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import KDA
from warpsmith.models.kimi_k3.shapes import EPS

_TRIAL_LAYERS, _TRIAL_BYTES = 4, 1 << 30


class Core:
    def __init__(self, dispatcher: Dispatcher[Deployment], attention: Any) -> None:
        self._dispatcher, self._attention = dispatcher, attention
        self._derived = self._derive()
        self._one_accepted = torch.ones(MAX_ROWS, dtype=torch.int32, device=attention.A_log.device)

    def refresh(self) -> None:
        """After a weight reload. In place, since the captured graphs hold these addresses."""
        for name, fresh in self._derive().items():
            self._derived[name].copy_(fresh)

    def run(
        self,
        step: DecodeStep,
        projected: torch.Tensor,
        out: torch.Tensor,
        caches: Sequence[torch.Tensor],
        slots: torch.Tensor,
        accepted: torch.Tensor | None,
    ) -> bool:
        """False, having done nothing, if vLLM's own kernel must run."""
        call = self._dispatcher.uses(KDA, step) and self.call(step, projected, out, caches, slots, accepted)
        return bool(call and self._dispatcher.launch(KDA, step, call))

    def call(
        self,
        step: DecodeStep,
        projected: torch.Tensor,
        out: torch.Tensor,
        caches: Sequence[torch.Tensor],
        slots: torch.Tensor,
        accepted: torch.Tensor | None,
    ) -> KernelCall | None:
        attention, (conv_state, state) = self._attention, caches[:2]
        accepted = self._one_accepted if accepted is None else accepted
        slots = slots[:, None] if slots.ndim == 1 else slots
        indices_fit = all(each.dtype == torch.int32 and len(each) >= step.requests for each in (slots, accepted))
        if not (indices_fit and out.is_contiguous()):
            return None
        tensors = {
            "projected": projected,
            "slots": slots,
            "accepted": accepted,
            "conv_state": conv_state,
            "state": state,
            "out": out,
            "w_fb": attention.f_b_proj.weight,
            "a_log": attention.A_log,
            "dt_bias": attention.dt_bias,
            **self._derived,
        }
        strides = {
            "row_stride": projected.stride(0),
            "slots_stride": slots.stride(0),
            "conv_stride": conv_state.stride(0),
            "state_stride": state.stride(0),
        }
        return KernelCall(KDA, self._dispatcher.deployment.kda_dims(step), tensors, strides)

    def _derive(self) -> dict[str, torch.Tensor]:
        taps = self._attention.conv1d.weight.detach()[:, 0].unflatten(0, (3, -1))
        return {"conv_weight": taps.mT.contiguous(), "norm_weight": self._attention.o_norm.weight.detach().float()}


def obstacle(attention: Any) -> str | None:
    """Why this layer, with the cache that is bound to it, is outside the contract."""
    conv_state, state = attention.kv_cache[:2]
    w_fb = getattr(attention.f_b_proj, "weight", None)
    problems = {
        "RecoverSSM (--use-replayssm)": attention.use_recoverssm,
        "the DS layout of the conv state": is_conv_state_dim_first(),
        f"a conv state in {conv_state.dtype}": conv_state.dtype != torch.bfloat16,
        f"a recurrent state in {state.dtype}": state.dtype != torch.float32,
        "a cache whose slots are not dense": not (conv_state[0].is_contiguous() and state[0].is_contiguous()),
        "a quantized f_b projection": w_fb is None or w_fb.dtype != torch.bfloat16 or not w_fb.is_contiguous(),
        "a conv bias": attention.conv1d.bias is not None,
        f"an output norm with eps {attention.o_norm.eps}": attention.o_norm.eps != EPS,
    }
    return next((f"{problem} is not verified" for problem, present in problems.items() if present), None)


class TrialCache:
    """Caches with the layout and strides of the bound ones, in memory of their own.

    By default vLLM backs only the first block of its cache until the graphs are captured, so the
    bound cache cannot hold a trial. Several layers take turns on the trial_cache, each in its own slots.
    """

    def __init__(self, attentions: Sequence[Any], step: DecodeStep) -> None:
        bound = attentions[0].kv_cache[:2]
        layer_bytes = step.rows * sum(cache.stride(0) * cache.element_size() for cache in bound)
        self.count = max(1, min(len(attentions), _TRIAL_LAYERS, _TRIAL_BYTES // layer_bytes))
        self.device, slots = bound[0].device, 2 + self.count * step.rows  # slot 0 and one more stay unused
        self._rng = torch.Generator().manual_seed(step.rows)
        self.caches = [c.new_empty_strided((slots, *c.shape[1:]), c.stride()) for c in bound]
        self._initial = [self.random(*cache.shape, dtype=cache.dtype) / 4 for cache in self.caches]
        order = 1 + torch.randperm(slots - 1, generator=self._rng)[: self.count * step.rows].int()
        self.slots = [own.view(step).to(self.device, copy=True) for own in order.chunk(self.count)]
        self.accepted = torch.randint(1, step.tokens + 1, (step.requests,), generator=self._rng).int().to(self.device)

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, generator=self._rng).to(self.device, dtype)

    def reset(self) -> None:
        for cache, initial in zip(self.caches, self._initial, strict=True):
            cache.copy_(initial)

    def results(self, outputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"output": torch.cat(list(outputs)), "conv state": self.caches[0], "state": self.caches[1].flatten(2)}
