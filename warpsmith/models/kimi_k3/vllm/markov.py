"""The drafter's head and its Markov steps, in the place of the drafter's own `sample_sequential`."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from vllm.models.kimi_k3.nvidia.specialized_decode.drafter.markov import why_not

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.selfcheck import Results, Trial
from warpsmith.models.kimi_k3.deployment.speculation import MARKOV
from warpsmith.models.kimi_k3.shapes import MARKOV_RANK
from warpsmith.models.kimi_k3.vllm.exchanges import Exchanges
from warpsmith.models.kimi_k3.vllm.sampling_trial import Requests, altered, bits_of
from warpsmith.models.kimi_k3.vllm.weights import misfit


class MarkovSteps:
    target = MARKOV

    def __init__(self, exchanges: Exchanges, runner: Any, _model: Any) -> None:
        self._exchanges, self._runner = exchanges, runner
        if not exchanges.drafter_obstacle(runner):
            self._drafter = runner.speculator.model
            self._theirs, self._drafter.sample_sequential = self._drafter.sample_sequential, self._sample

    def obstacle(self, step: DecodeStep) -> str | None:
        exchanges, speculator = self._exchanges, self._runner.speculator
        if problem := exchanges.obstacle(self._runner, step) or exchanges.drafter_obstacle(self._runner):
            return problem
        if feature := why_not(speculator, self._drafter, step.requests):
            return f"it does not serve {feature}"
        tables = self._drafter.model.markov_head.markov_w1, self._drafter.model.markov_head.markov_w2
        misfits = (misfit("a Markov weight", each.weight, exchanges.vocabulary, MARKOV_RANK) for each in tables)
        return exchanges.logits_obstacle(self._drafter, speculator) or next(filter(None, misfits), None)

    def _sample(self, speculator: Any, requests: int, hidden: torch.Tensor) -> bool:
        """A drafter that predicts from its anchor samples every row, in their order."""
        exchanges, step = self._exchanges, DecodeStep(requests, speculator.num_speculative_steps + 1)
        if exchanges.dispatcher.uses(MARKOV, step):
            head = self._drafter.model.markov_head
            tensors = {
                "embeddings": head.markov_w1.weight,
                "weight": head.markov_w2.weight.chunk(exchanges.deployment.tp)[exchanges.rank],
                "inputs": speculator.input_buffers.input_ids,
                "slots": speculator.sample_idx_mapping,
                "positions": speculator.sample_pos,
                "temperatures": speculator.temperature,
                "seeds": speculator.seeds,
                "cache": speculator.draft_logits.values,
                "tokens": speculator.draft_tokens,
            }
            if exchanges.with_head(MARKOV, step, hidden[: step.rows - requests], self._drafter.lm_head, tensors):
                return True
        return bool(self._theirs(speculator, requests, hidden))

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        real, drafts, vocabulary = self._runner.speculator, step.tokens - 1, self._exchanges.vocabulary
        made_up, rows = Requests(step, real.device), step.requests * drafts
        hidden = made_up.hidden(rows)
        cache, tokens = hidden.new_zeros(step.requests, drafts, vocabulary), real.draft_tokens[: step.requests].clone()
        speculator = altered(
            real,
            input_buffers=SimpleNamespace(input_ids=made_up.below(vocabulary, rows).to(real.input_buffers.input_ids)),
            sample_indices=torch.arange(rows, device=real.device),
            sample_idx_mapping=made_up.slots.repeat_interleave(drafts).to(real.sample_idx_mapping),
            sample_pos=made_up.below(1 << 20, rows).to(real.sample_pos),
            temperature=made_up.temperatures,
            seeds=made_up.seeds,
            draft_logits=altered(real.draft_logits, values=cache),
            draft_tokens=tokens,
        )

        def reset() -> None:
            cache.zero_()
            tokens.zero_()

        def sample() -> None:
            made_up.meet()
            speculator._sample_sequential(step.requests, hidden)

        def run() -> Results:
            sample()
            return {"draft": bits_of(tokens), "row of draft logits": cache}

        yield Trial(reset, run, sample)
