"""The start-up check of our layers: a whole decode step, since upstream's mailboxes allow no part of one to run."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from vllm.models.kimi_k3.nvidia.specialized_decode.runtime import decode

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.selfcheck import FP8_SLACK, Results, Seam, Trial
from warpsmith.models.kimi_k3.deployment.layers import LAYERS
from warpsmith.models.kimi_k3.vllm import kda, mla
from warpsmith.models.kimi_k3.vllm.chain import TOP, Chain
from warpsmith.models.kimi_k3.vllm.weights import HIDDEN

Tensor = torch.Tensor
Visit = Callable[[int, Tensor, Tensor], None]


class ChainSeam:
    target = LAYERS

    def __init__(self, executor: Any, chain: Chain, parts: Sequence[Seam]) -> None:
        self._executor, self._chain, self._parts = executor, chain, parts

    def obstacle(self, step: DecodeStep) -> str | None:
        return next(filter(None, (part.obstacle(step) for part in self._parts)), None) or self._chain.obstacle(step)

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        """Each of our layers starts from the input that upstream's had, so a difference does not grow with depth."""
        executor = self._executor
        layers = {"kda": list[Any](), "mla": list[Any]()}
        for each in executor.attention.values():
            layers[each.kind].append(each.layer)
        states = kda.TrialCache([layers["kda"][0].self_attn], step)
        pages = [mla.TrialCache(layer, step, executor.max_context, len(layers["mla"])) for layer in layers["mla"]]
        plan, embedded = self._plan(step, states, pages[0]), states.random(step.rows, HIDDEN)
        theirs = embedded.new_empty(len(executor.layers), 2, step.rows, HIDDEN)

        def whole_step() -> Any:
            return executor.run(plan, None, embedded)

        def run() -> Results:
            seen = torch.full_like(theirs, torch.nan)

            def note(index: int, x: Tensor, prefix: Tensor) -> None:
                theirs[index] = seen[index] = torch.stack([x, prefix])

            def note_and_replace(index: int, x: Tensor, prefix: Tensor) -> None:
                seen[index] = torch.stack([x, prefix])
                x.copy_(theirs[index, 0])
                prefix.copy_(theirs[index, 1])

            with self._visited(note, note_and_replace), self._steady_routing():
                result = whole_step()
            out, streams = result if isinstance(result, tuple) else (result, [])
            results = {f"input of layer {index}": each for index, each in enumerate(seen)}
            entries = torch.cat([trial_cache.new_entries() for trial_cache in pages])
            return results | states.results([out, *streams]) | {"MLA cache entry": entries}

        def reset() -> None:
            states.reset()
            for trial_cache in pages:
                trial_cache.reset()

        caches = [states.caches] * len(layers["kda"]) + [trial_cache.cache for trial_cache in pages]
        owners = [layer.self_attn for layer in (*layers["kda"], *layers["mla"])]
        with _replaced(*((owner, "kv_cache", cache) for owner, cache in zip(owners, caches, strict=True))):
            yield Trial(reset, run, whole_step, FP8_SLACK)

    def _plan(self, step: DecodeStep, states: kda.TrialCache, pages: mla.TrialCache) -> Any:
        [slots], layers = states.slots, self._executor.attention.values()
        indices = {"spec_state_indices_tensor": slots, "non_spec_state_indices_tensor": slots[:, 0]}
        paged = SimpleNamespace(block_table=pages.table, seq_lens=pages.lengths, dcp_tot_seq_lens=None)
        metadata = SimpleNamespace(**indices, num_accepted_tokens=states.accepted, decode=paged)
        mapping = {each.layer.self_attn.layer_name: pages.slots for each in layers if each.kind == "mla"}
        return decode.Step(step.tokens, [metadata] * len(layers), mapping, positions=torch.empty(step.rows))

    def _visited(self, theirs: Visit, ours: Visit) -> contextlib.AbstractContextManager[None]:
        def tapped(index: int, run: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def call(x: Tensor, out: Tensor, prefix: Tensor, *others: Any) -> Tensor:
                theirs(index, x, prefix)
                return run(x, out, prefix, *others)

            return call

        taps = [(each, "run", tapped(index, each.run)) for index, each in self._executor.attention.items()]
        return _replaced((self._chain, "visit", ours), *taps)

    @contextlib.contextmanager
    def _steady_routing(self) -> Iterator[None]:
        """Rounding flips near-ties in the router. With a large bias, both sides take the same experts."""
        biases = [moe.front["bias"] for moe in self._chain.moes.values()]
        saved = [bias.clone() for bias in biases]
        try:
            for bias in biases:
                bias.scatter_add_(0, bias.topk(TOP).indices, torch.full_like(bias, 2))  # a score is under 1
            yield
        finally:
            for bias, original in zip(biases, saved, strict=True):
                bias.copy_(original)


@contextlib.contextmanager
def _replaced(*attributes: tuple[object, str, object]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in attributes]
    try:
        for each in attributes:
            setattr(*each)
        yield
    finally:
        for each in originals:
            setattr(*each)
