"""Layers as vLLM's own `SpecializedDecode` builds and runs them, with its streams, prefetches and choice of kernels.

Row t of the input is zero but for element t. It stays so, as the weights are zero, and column t of a router then picks
that row's experts.
"""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from warpsmith.emulator.check.work import KernelWork
from warpsmith.evaluators.timing.capture import Capture
from warpsmith.evaluators.timing.tape import Tape
from warpsmith.models.kimi_k3 import outside, shapes
from warpsmith.models.kimi_k3.shapes import EXPERTS, HIDDEN, TOP
from warpsmith.models.kimi_k3.upstream.step.imports import DEVICE, prepare_runtime, upstream
from warpsmith.models.kimi_k3.upstream.step.modules import BETA, F32, LINEAR_BETA, U8, Modules, full

prepare_runtime()
_MAX_CONTEXT = 1 << 17  # the least that it is prepared for
_SMALL_BATCH = 2


def layers(tp: int, requests: int, tokens: int, context: int, kinds: list[list[str]], experts: list[int]) -> Tape:
    """Each of `kinds` is a part's name, "kda" or "mla", and "dense" or "moe". `experts` are those that each touches."""
    return _backbone(tp, requests, tokens, context, tuple(map(tuple, kinds))).record(experts)


def projection(rows: int, n: int, k: int) -> Tape:
    tp = (
        8
        if n in (shapes.kda_projection_width(shapes.HEADS // 8), shapes.mla_projection_width(shapes.HEADS // 8))
        else 16
    )
    policies, weight = (
        upstream("runtime.providers").projection_policies(tp, n, [rows]),
        (capture := Capture()).weight(n, k),
    )
    product, x, out = (
        upstream("cutedsl.gemm.decode").DecodeProjection(weight, [rows], policies),
        full(0, rows, k),
        full(0, rows, n),
    )
    return capture.record(lambda _: capture.role("projection")(product.run)(x, out))


def attention(tp: int, requests: int, tokens: int, context: int) -> Tape:
    """MLA from its projected input to its gated output. Its splits are planned once a step, so that is left out."""
    modules, rows = Modules(capture := Capture(), tp, requests, tokens, context), requests * tokens
    own, metadata, width = modules.mla(), modules.metadata(), shapes.mla_projection_width(modules.heads)
    core = upstream("cutedsl.mla.prepared").PreparedMla(
        own,
        {rows: width},
        full(0, rows, modules.heads, shapes.ENTRY, dtype=U8),
        max_context=max(context, _MAX_CONTEXT),
        queries=(tokens,),
        balanced=upstream("cutedsl.mla.balanced").BalancedMla(modules.heads, DEVICE, False),
        plans=False,
    )
    with _only_compiling(capture):
        core.prepare_cache(own.kv_cache)
    core.plan(metadata.decode.seq_lens, rows, tokens)
    tensors, decode = (full(0, rows, width), full(0, rows, shapes.VALUE * modules.heads)), metadata.decode
    step = {"slots": metadata.slots, "block_table": decode.block_table, "lengths": decode.seq_lens, "q": tokens}
    return capture.record(lambda _: capture.role("mla_decode")(core.run)(*tensors, cache=own.kv_cache, **step))


class _Backbone:
    def __init__(self, tp: int, requests: int, tokens: int, context: int, kinds: Sequence[tuple[str, ...]]) -> None:
        self._capture, self._rows, self._tokens, self._kinds = Capture(tp), requests * tokens, tokens, kinds
        self._modules = modules = Modules(self._capture, tp, requests, tokens, context)
        self._layers = [self._layer(index, *kind[1:]) for index, kind in enumerate(kinds)]
        self._metadata, self._input = modules.metadata(), torch.eye(self._rows, HIDDEN).bfloat16().to(DEVICE)
        self._ends = {
            "embed_tokens": modules.linear(shapes.VOCABULARY // tp, HIDDEN, org_vocab_size=shapes.VOCABULARY),
            "output_attn_res_norm": modules.norm(),
            "output_attn_res_proj": modules.linear(1, HIDDEN),
            "norm": modules.norm(),
        }
        options = {"dsa": False, "dcp": 1, "fi_kernels": None, "prims_ts_rows": None}
        config = SimpleNamespace(
            q=tokens, capture_sizes=[self._rows], max_context=max(context, _MAX_CONTEXT), **options
        )
        self._runtimes = [self._runtime(rank, config) for rank in self._capture]

    def record(self, experts: Sequence[int]) -> Tape:
        for layer, count in zip(self._layers, experts, strict=True):
            if layer.is_moe_layer:
                layer.mlp.gate.weight[:, : self._rows] = (_logits(self._rows, count).T * HIDDEN**-0.5).to(DEVICE)
        for rank in self._capture:
            self._runtimes[rank].process_weights_after_loading()
            self._runtimes[rank].blocks[: self._rows] = self._input[:, None]
        return self._capture.record(self._run)

    def _run(self, rank: int) -> None:
        runtime, metadata = self._runtimes[rank], self._metadata
        self._capture.begin(self._kinds[0][0])
        if cores := [each.core for each in runtime.attention.values() if each.kind == "mla"]:
            cores[0].plans = False  # it plans for all the MLA layers, and it stands for many here
            self._capture.role("", local=True)(cores[0].plan)(metadata.decode.seq_lens, self._rows, self._tokens)
        step = upstream("runtime.decode").Step(self._tokens, [metadata] * len(self._layers), {"mla": metadata.slots})
        runtime.run(step, None, self._input)

    def _layer(self, index: int, attention: str, feed_forward: str) -> Any:
        layer = self._modules.residual(shapes.TYPICAL_BLOCKS * bool(index), not index)
        layer.layer_idx, layer.is_moe_layer = index, feed_forward == "moe"
        layer.self_attn, layer.mlp = (getattr(self._modules, name)() for name in (attention, feed_forward))
        return layer

    def _for_rank(self, layer: Any, rank: int) -> Any:
        """The ranks share their weights. All but the first send every row to the same experts, which runs quickly."""
        own = copy.copy(layer)
        own.mlp = mlp = copy.copy(layer.mlp)
        if layer.is_moe_layer:
            tail = SimpleNamespace(rank=rank, contract=SimpleNamespace(tp_size=self._modules.tp, rms_eps=shapes.EPS))
            mlp.experts = SimpleNamespace(**vars(mlp.experts), _k3_latent_moe_tail_op=tail)
            if rank and self._rows > _SMALL_BATCH:  # with fewer, the ranks route together
                bias = (torch.arange(EXPERTS) < TOP).to(DEVICE, F32)
                mlp.gate = SimpleNamespace(weight=mlp.gate.weight, e_score_correction_bias=bias)
        return own

    def _runtime(self, rank: int, config: Any) -> Any:
        decode, tp = upstream("runtime.decode"), self._modules.tp
        sys.modules["vllm.distributed"].get_tp_group.return_value = SimpleNamespace(
            world_size=tp, rank_in_group=rank, device_group=None
        )
        backbone = SimpleNamespace(
            layers=[self._for_rank(layer, rank) for layer in self._layers],
            start_layer=0,
            end_layer=len(self._layers),
            config=SimpleNamespace(activation_situ_beta=BETA, activation_situ_linear_beta=LINEAR_BETA),
            aux_hidden_state_layers=(),
            num_attn_res_blocks=shapes.SAVED_BLOCKS,
            **self._ends,
        )

        class OneShape(decode.SpecializedDecode):  # type: ignore[name-defined]
            def build_providers(self) -> None:
                self.queries = (self.q,)
                super().build_providers()

        def all_reduce(rows: torch.Tensor) -> torch.Tensor:
            self._capture.assume("all-reduce", outside.all_reduce(tp, len(rows)))
            return rows

        # Its kernels for one or two rows need a table of the SMs, which takes seconds to probe.
        chain, small = decode.small_batch_chain, self._rows <= _SMALL_BATCH
        probe, build = chain.initialize_designated, chain.SmallBatchChain if small else lambda *_: None

        def designate(table: torch.Tensor) -> None:
            if small and not rank:
                probe(table)
                self._sms = table
            elif small:
                table.copy_(self._sms)

        replaced = mock.patch.multiple(chain, initialize_designated=designate, SmallBatchChain=build)
        with mock.patch.object(decode, "all_reduce", all_reduce), replaced:
            runtime = OneShape(backbone, config)
        with _only_compiling(self._capture):
            runtime.prepare_kv()
        self._label(runtime)
        return runtime

    def _label(self, runtime: Any) -> None:
        def role(owner: Any, method: str, name: str, local: bool = False) -> None:
            setattr(owner, method, self._capture.role(name, local)(getattr(owner, method)))

        role(runtime.prefetch, "fork", "", local=True)
        for index, (part, kind, feed_forward) in enumerate(self._kinds):
            own, moe = runtime.attention[index], runtime.feed_forward[index]
            own.run = _after(functools.partial(self._capture.begin, part), own.run)
            role(own.projection, "run", "projection", local=True)
            role(own.core, "run", f"{kind}_decode", local=True)
            role(own.output, "run", "oproj_allreduce")
            if feed_forward == "dense":
                role(moe, "run", "", local=True)
                continue
            for method in ("route", "shared_expert"):
                role(moe.front, method, "moe_front")
            for product in (moe.front.gate_up, moe.front.down):
                role(product, "run", "moe_front", local=True)
            for method in ("group", "run"):
                role(moe.experts, method, "moe_experts", local=self._rows not in moe.tail.publish)
            role(moe.tail, "run", "moe_tail")
            role(moe, "run", "moe_front")
            if moe.small_batch:
                self._label_small_batch(moe.small_batch)

    def _label_small_batch(self, chain: Any) -> None:
        def experts(launch: tuple[Any, Any]) -> tuple[Any, Any]:
            return self._capture.role("moe_experts")(launch[0].__call__), launch[1]

        if self._modules.tp == 8:
            chain.routed = experts(chain.routed)
        else:
            chain.codes = {rows: (front, experts(routed), tail) for rows, (front, routed, tail) in chain.codes.items()}
        tail, run = self._capture.role("moe_tail"), chain.run
        chain.tail_weights.run = tail(chain.tail_weights.run)
        chain.run = lambda out, consume: run(out, tail(consume))


def _only_compiling(capture: Capture) -> AbstractContextManager[Any]:
    """It launches kernels on dummy inputs so that they compile, and some of those launches are out of bounds."""
    submit = capture.gpu.submit
    return mock.patch.object(
        capture.gpu, "submit", lambda work, stream: isinstance(work, KernelWork) or submit(work, stream)
    )


def _logits(rows: int, distinct: int) -> torch.Tensor:
    """Normal ones, since its router is slow on ties. The largest of each row are those of its routes."""
    rng, chosen = torch.Generator().manual_seed(0), torch.tensor(shapes.routes(rows, distinct))
    order = torch.rand(rows, EXPERTS, generator=rng).scatter(1, chosen, -1).argsort(1)
    values = torch.randn(rows, EXPERTS, generator=rng).sort(1, descending=True).values + 0.1 * (
        torch.arange(EXPERTS) < TOP
    )
    return torch.empty(rows, EXPERTS).scatter(1, order, values)


def _after(first: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    def both(*arguments: Any) -> Any:
        first()
        return function(*arguments)

    return both


_backbone = functools.lru_cache(maxsize=1)(_Backbone)
