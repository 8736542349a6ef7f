"""The model's head and the verification of its drafts, in the place of the model runner's `sample`."""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.selfcheck import Results, Trial
from warpsmith.models.kimi_k3.deployment.speculation import VERIFY
from warpsmith.models.kimi_k3.shapes import BLOCK, STANDARD, SYNTHETIC
from warpsmith.models.kimi_k3.vllm.exchanges import Exchanges, first_of
from warpsmith.models.kimi_k3.vllm.sampling_trial import Requests, altered, bits_of

Tensor = torch.Tensor
Sampled = tuple[Any, Tensor, Tensor]
_COLDEST, _HOTTEST = np.float32(0.01), 2


class Verification:
    target = VERIFY

    def __init__(self, exchanges: Exchanges, runner: Any, model: Any) -> None:
        self._exchanges, self._runner, self._model = exchanges, runner, model
        self._no_rates = torch.zeros(exchanges.deployment.drafts, dtype=torch.float32, device=runner.device)
        runner.sample = functools.partial(self._sample, runner)

    def obstacle(self, step: DecodeStep) -> str | None:
        runner, sampler = self._runner, self._runner.sampler
        if type(sampler) is not Sampler or type(runner.rejection_sampler) is not RejectionSampler:
            return "the sampler is not vLLM's plain one"
        problems = {
            "verification is loose (FLy)": runner.rejection_sampler.fly_window_size,
            "sampling is sharded by request": runner.batch_sharder is not None,
            "some tokens are masked": runner.masked_token_ids is not None,
            "NaNs in the logits are counted": sampler.compute_nans,
            "traces are replayed": sampler.trace_replay_state is not None,
            "sampling masks are returned": sampler.return_sampling_mask,
        }
        exchanges = self._exchanges
        return (
            exchanges.obstacle(runner, step)
            or first_of(problems)
            or exchanges.logits_obstacle(self._model, runner.speculator)
        )

    def _sample(self, runner: Any, hidden: Tensor, batch: Any, grammar: Any) -> Sampled:
        """Every rank has the same batch, and so takes the same way."""
        step = DecodeStep(batch.num_reqs, self._exchanges.deployment.drafts + 1)
        if self._exchanges.dispatcher.uses(VERIFY, step) and grammar is None and _is_plain(runner.sampler, batch, step):
            states = runner.sampler.sampling_states
            sampled = hidden.new_empty(step, dtype=torch.int64)
            counts, rejected = (hidden.new_empty(step.requests, dtype=torch.int32) for _ in range(2))
            tensors = {"inputs": batch.input_ids, "positions": batch.positions, "slots": batch.idx_mapping}
            tensors |= {"temperatures": states.temperature.gpu, "seeds": states.seeds.gpu}
            tensors |= {"cache": runner.speculator.draft_logits.values}
            tensors |= {"sampled": sampled, "counts": counts, "rejected": rejected}
            rates = runner.rejection_sampler.synthetic_conditional_rates
            tensors["rates"] = self._no_rates if rates is None else rates
            head, method = self._model.lm_head, _method_of(runner.rejection_sampler)
            if self._exchanges.with_head(VERIFY, step, hidden[: step.rows], head, tensors, method=method):
                return SamplerOutput(sampled, None, None, counts, rejected), counts, rejected
        theirs: Sampled = type(runner).sample(runner, hidden, batch, grammar)
        return theirs

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        """The drafts come from logits near the model's, so that some are accepted and some are not."""
        made_up, vocabulary = Requests(step, self._runner.device), self._exchanges.vocabulary
        hidden, shape = made_up.hidden(step.rows), (step.requests, step.tokens - 1, vocabulary)
        logits = self._model.compute_logits(hidden).view(*step, vocabulary)[:, :-1]
        near = (logits + made_up.normal(*shape) / 2).bfloat16()
        drafts = (near + made_up.temperatures[made_up.slots, None, None] * made_up.gumbel(*shape)).argmax(2)
        batch = _batch(step, made_up, torch.cat([drafts[:, :1], drafts], 1).flatten(), self._runner.input_buffers)
        runner = _with_state(self._runner, made_up, torch.empty_like(near).index_copy_(0, made_up.slots, near))

        def sample() -> Sampled:
            made_up.meet()
            return self._sample(runner, hidden, batch, None)

        def run() -> Results:
            output, counts, rejected = sample()
            tokens = output.sampled_token_ids * (torch.arange(step.tokens, device=counts.device) < counts[:, None])
            return {"count of tokens": bits_of(torch.stack([counts, rejected])), "token": bits_of(tokens)}

        yield Trial(lambda: None, run, sample)


def _method_of(sampler: Any) -> int:
    if sampler.synthetic_conditional_rates is not None:
        return SYNTHETIC
    return BLOCK if sampler.use_block_verification else STANDARD


def _is_plain(sampler: Any, batch: Any, step: DecodeStep) -> bool:
    """Each request verifies all its drafts, and asks for nothing but a temperature."""
    slots = batch.idx_mapping_np
    temperatures = sampler.sampling_states.temperature.np[slots]
    return bool(
        batch.num_tokens == step.rows
        and batch.num_draft_tokens == step.rows - step.requests
        and (np.diff(batch.cu_num_logits_np) == step.tokens).all()
        and not batch.has_prefill
        and not sampler.may_mask_logits[slots].any()  # any filter, penalty, bias or processor sets it
        and sampler.get_logprobs_dims(slots) is None
        and ((temperatures == 0) | (temperatures >= _COLDEST) & (temperatures <= _HOTTEST)).all()
    )


def _batch(step: DecodeStep, made_up: Requests, ids: Tensor, buffers: Any) -> SimpleNamespace:
    rows, starts = (
        torch.arange(step.rows, device=ids.device),
        np.arange(step.requests + 1, dtype=np.int32) * step.tokens,
    )
    lengths = step.tokens + 1 + made_up.below(1 << 19, step.requests)
    return SimpleNamespace(
        num_reqs=step.requests,
        num_tokens=step.rows,
        num_draft_tokens=step.rows - step.requests,
        has_prefill=False,
        input_ids=ids.to(buffers.input_ids),
        positions=(lengths[rows // step.tokens] - step.tokens + rows % step.tokens).to(buffers.positions),
        seq_lens=lengths.int(),
        seq_lens_cpu_upper_bound=lengths.int().cpu(),
        logits_indices=rows,
        idx_mapping=made_up.slots,
        idx_mapping_np=made_up.slots.cpu().numpy(),
        expanded_idx_mapping=made_up.slots[rows // step.tokens],
        expanded_local_pos=(rows % step.tokens).int(),
        cu_num_logits=torch.from_numpy(starts).to(ids.device),
        cu_num_logits_np=starts,
    )


def _with_state(runner: Any, made_up: Requests, cache: Tensor) -> Any:
    """A copy of the runner, which has the made-up requests in its first slots."""
    temperatures = made_up.temperatures.cpu().numpy()
    states = altered(
        runner.sampler.sampling_states,
        temperature=SimpleNamespace(gpu=made_up.temperatures, np=temperatures),
        seeds=SimpleNamespace(gpu=made_up.seeds),
        num_logprobs=np.full(len(temperatures), NO_LOGPROBS),
    )
    sampler = altered(
        runner.sampler,
        sampling_states=states,
        needs_logits_processing=~np.isin(temperatures, (0, 1)),
        may_mask_logits=np.zeros(len(temperatures), bool),
        req_states=SimpleNamespace(prefill_len=SimpleNamespace(gpu=torch.ones_like(made_up.slots).int())),
    )
    return altered(
        runner,
        sampler=sampler,
        rejection_sampler=altered(runner.rejection_sampler, sampler=sampler),
        speculator=SimpleNamespace(draft_logits=altered(runner.speculator.draft_logits, values=cache)),
    )
