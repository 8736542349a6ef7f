"""What the seams around the layers share: their mailboxes, their calls, and what they ask of vLLM's modules."""

from collections.abc import Iterable
from typing import Any

import torch

from warpsmith.export.runtime.deployment import DecodeStep, Dims
from warpsmith.export.runtime.dispatcher import Dispatcher, KernelCall
from warpsmith.export.runtime.ranks import Mailboxes
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.speculation import DRAFT_LAYERS, MARKOV, VERIFY
from warpsmith.models.kimi_k3.shapes import HIDDEN
from warpsmith.models.kimi_k3.vllm.weights import misfit

Tensor = torch.Tensor


class Exchanges:
    """Each mailbox has one turn, since the all-reduces of the model or the drafter lie between two of its uses."""

    def __init__(self, dispatcher: Dispatcher[Deployment], seams: Iterable[str]) -> None:
        self.dispatcher, self.deployment = dispatcher, dispatcher.deployment
        self.vocabulary = self.deployment.tp * self.deployment.shard
        self._words = _mailbox_words(self.deployment.tp, self.vocabulary)
        wanted = {f"{seam} {name}": words for seam in seams for name, words in self._words.get(seam, {}).items()}
        if wanted:  # `draft_keys` alone needs no multicast object
            self._mailboxes = Mailboxes(dispatcher.card, wanted, turns=1)
            self.rank = self._mailboxes.rank

    def call(
        self, seam: str, target: str, dims: Dims, tensors: dict[str, Tensor], *mailboxes: str, **scalars: int
    ) -> KernelCall:
        boxes, places = self._mailboxes.arguments(0, *(f"{seam} {name}" for name in mailboxes))
        tensors = tensors | {name.removeprefix(f"{seam} "): each for name, each in boxes.items()}
        scalars |= {name.removeprefix(f"{seam} "): each for name, each in places.items()}
        return KernelCall(target, dims, tensors, scalars)

    def with_head(
        self, seam: str, step: DecodeStep, hidden: Tensor, head: Any, tensors: dict[str, Tensor], **scalars: int
    ) -> bool:
        """Launches the head, and the seam's target on its logits. False, having done nothing, if they do not fit."""
        (projection, size), (target, dims) = self.deployment.calls_of(seam, step)
        logits = hidden.new_empty(size["rows"], size["n"])
        calls = [
            KernelCall(projection, size, {"x": hidden, "weight": head.weight, "out": logits}, {}),
            self.call(seam, target, dims, tensors | {"logits": logits}, *self._words[seam], **scalars),
        ]
        if misfit("x", hidden, size["rows"], HIDDEN) or not all(map(self.dispatcher.fits, calls)):
            return False
        return all(self.dispatcher.launch(seam, step, each, before_ours=each is calls[0]) for each in calls)

    def obstacle(self, runner: Any, step: DecodeStep) -> str | None:
        """Of any seam that has mailboxes."""
        if not self._mailboxes.usable:
            return "the ranks have no NVLink multicast object"
        return "the server takes fewer requests" if step.requests > runner.max_num_reqs else None

    def drafter_obstacle(self, runner: Any) -> str | None:
        speculator = runner.speculator
        if type(getattr(speculator, "model", None)).__name__ != "SpecializedK3DSparkForCausalLM":
            return "the drafter is not K3's DSpark"
        return None if speculator.sample_from_anchor else "the drafter does not predict from its anchor"

    def logits_obstacle(self, model: Any, speculator: Any) -> str | None:
        """Unless the logits are the plain BF16 product, and the drafts' are kept whole on every rank."""
        processor, cache = model.logits_processor, getattr(speculator, "draft_logits", None)
        if cache is None:
            return "the drafts are not probabilistic"
        problems = {
            "the logits are scaled or capped": processor.scale != 1 or processor.soft_cap is not None,
            "the logits are not BF16": processor.head_dtype not in (None, torch.bfloat16),
            "the vocabulary is padded": processor.org_vocab_size != self.vocabulary,
            "sampling is sharded by request": cache.row_mapping is not None,
            "the noise is FP64": speculator.use_fp64_gumbel,
        }
        return (
            first_of(problems)
            or misfit("the head", model.lm_head.weight, self.deployment.shard, HIDDEN)
            or misfit("the draft logits", cache.values, len(cache.values), self.deployment.drafts, self.vocabulary)
        )


def first_of(problems: dict[str, object]) -> str | None:
    return next((problem for problem, holds in problems.items() if holds), None)


def _mailbox_words(ranks: int, vocabulary: int) -> dict[str, dict[str, int]]:
    """By seam and name, for each row."""
    parts = vocabulary // 2048
    return {
        VERIFY: {"sums": 4 * (parts + 1), "bids": 4 * parts},
        DRAFT_LAYERS: {
            "attended": ranks * HIDDEN // 2,
            "fed": ranks * HIDDEN // 2,
            "embedded": HIDDEN // 2,
            "present": 4,
        },
        MARKOV: {"bids": vocabulary // 64, "gathered": vocabulary // 2},
    }
