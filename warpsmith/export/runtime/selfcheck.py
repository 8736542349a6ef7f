"""The start-up check: each kernel against the op that it would replace, for numbers and for speed."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from warpsmith.device.rounds import interleaved, median_interval
from warpsmith.export.runtime import MISLAID, UNCHECKED, WRONG
from warpsmith.export.runtime.deployment import MAX_ROWS, DecodeStep, Deployment
from warpsmith.export.runtime.dispatcher import Dispatcher
from warpsmith.export.runtime.ranks import everyones
from warpsmith.export.runtime.requirements import UnmetRequirements, unverified_mode

logger = init_logger("vllm.warpsmith")  # vLLM shows only the loggers under its own name
Results = dict[str, torch.Tensor]
# Both sides round to BF16, in different places. These catch a wrong kernel; the gates hold the tight bound.
MAX_NORM_ERROR, MAX_ELEMENT_ERROR = 2**-5, 2**-4
FP8_SLACK = 4  # where the sides round to FP8 in different places: each such rounding is off by up to 6%
KEPT = "NOT FASTER than vLLM's, and kept so that replicas agree"


@dataclass(frozen=True)
class Trial:
    reset: Callable[[], None]
    run: Callable[[], Results]
    """Goes through the real call site, which the dispatcher sends to our kernel or to vLLM's."""
    timed: Callable[[], object] | None = None
    """What to time, if `run` does more than a real step."""
    slack: float = 1


class Seam(Protocol):
    target: str

    def obstacle(self, step: DecodeStep) -> str | None: ...
    def trial(self, step: DecodeStep) -> AbstractContextManager[Trial]: ...


class Outcome(NamedTuple):
    used: bool
    reason: str
    detail: str = ""


def choose(dispatcher: Dispatcher[Deployment], seams: Sequence[Seam], config: Any) -> dict[str, Outcome]:
    """Switches on what is right on every rank, and logs it.

    Unless it is told to race, no clock has a say, so every replica of a deployment makes the same choices.
    """
    if len(set(everyones((dispatcher.export.id, dispatcher.settings.model_dump_json())))) > 1:
        raise UnmetRequirements(["the ranks have different exports installed, or different settings"])
    with torch.no_grad():
        own = dict(_judge_all(dispatcher, {seam.target: seam for seam in seams}, config))
    ranks = everyones(own)
    agreed = {name: _agree([outcomes[name] for outcomes in ranks]) for name in own}
    if refused := [name for name in dispatcher.settings.pin or () if not agreed[name].used]:
        raise UnmetRequirements([f"{name} is pinned, but: {'; '.join(agreed[name][1:])}" for name in refused])
    if not dispatcher.settings.race and (open_ := [name for name, each in agreed.items() if each.reason == UNCHECKED]):
        advice = "Other replicas may use it. Start again, or leave it out of targets or pin on all of them"
        raise UnmetRequirements([f"the check of {name} failed: {agreed[name].detail}. {advice}" for name in open_])
    dispatcher.active = {name for name, outcome in agreed.items() if outcome.used}
    dispatcher.launches.clear()
    dispatcher.free_unused()
    if get_tp_group().rank_in_group == 0:
        calm = dispatcher.active and not any(outcome.reason == KEPT for outcome in agreed.values())
        (logger.info if calm else logger.warning)("%s", _summary(dispatcher, agreed, config))
    return agreed


def _tokens_verified(config: Any) -> int:
    return int(1 + (config.speculative_config.num_speculative_tokens if config.speculative_config else 0))


def _judge_all(
    dispatcher: Dispatcher[Deployment], seams: dict[str, Seam], config: Any
) -> Iterator[tuple[str, Outcome]]:
    settings, mode, verified = dispatcher.settings, unverified_mode(config), _tokens_verified(config)
    for target in dispatcher.seams:
        deployment = dispatcher.deployment
        steps = {deployment.choice_name(target, step): step for step in reversed(deployment.steps_of(target))}
        for name, step in sorted(steps.items(), key=lambda item: item[1][::-1]):
            if settings.targets is not None and target not in settings.targets:
                reason: str | None = "left out of targets"
            elif settings.pin is not None and name not in settings.pin:
                reason = "not pinned"
            elif step.tokens not in (1, verified):
                reason = f"the server verifies {verified} tokens a request"
            else:
                reason = mode or (None if target in seams else "this decode backend has no seam for it")
            yield name, Outcome(False, reason) if reason else _judge(dispatcher, seams[target], step)


def _judge(dispatcher: Dispatcher[Deployment], seam: Seam, step: DecodeStep) -> Outcome:
    """In a collective seam's trial the ranks wait for each other, so they agree at each point where one could leave."""
    name = dispatcher.deployment.choice_name(seam.target, step)
    together = dispatcher.deployment.is_collective(seam.target)

    def anyones(refusal: Outcome | None) -> Outcome | None:
        outcome = _agree(everyones(refusal or Outcome(True, ""))) if together else refusal
        return outcome if outcome and not outcome.used else None

    def graphs(trial: Trial, run: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
        def work(active: set[str]) -> Any:
            dispatcher.active, dispatcher.step = active, step
            return run()

        trial.reset()
        return {who: dispatcher.card.capture(partial(work, on)) for who, on in (("theirs", set()), ("ours", {name}))}

    with ExitStack() as stack:
        stack.callback(dispatcher.switch_off)
        try:
            if not (refusal := (reason := seam.obstacle(step)) and Outcome(False, reason)):
                dispatcher.load(seam.target, step)
                trial = stack.enter_context(seam.trial(step))
        except Exception as error:  # the other ranks are waiting to hear from this one
            refusal = _failure(name, error)
        if refusal := anyones(refusal or None):
            return refusal
        try:
            checked = graphs(trial, trial.run)
            refusal = _compare(trial, checked)
            if refusal := anyones(refusal if dispatcher.launches[name] else Outcome(False, MISLAID)):
                return refusal
            if dispatcher.settings.pin is not None:
                return Outcome(True, "pinned")
            return _race(dispatcher, graphs(trial, trial.timed) if trial.timed else checked)
        except Exception as error:
            if together:  # the others' kernels would poll for ever
                raise
            return _failure(name, error)


def _failure(name: str, error: Exception) -> Outcome:
    logger.debug("the check of %s failed", name, exc_info=True)
    return Outcome(False, UNCHECKED, repr(error)[:300])


def _compare(trial: Trial, graphs: dict[str, Callable[[], Results]]) -> Outcome | None:
    results = {}
    for who, replay in graphs.items():
        trial.reset()
        results[who] = {what: tensor.clone() for what, tensor in replay().items()}
    for what, theirs in results["theirs"].items():
        error = results["ours"][what].float() - theirs.float()
        for order, limit in ((2, MAX_NORM_ERROR), (torch.inf, MAX_ELEMENT_ERROR)):
            size, scale = (torch.linalg.vector_norm(each, order, dim=-1) for each in (error, theirs.float()))
            if not (size <= trial.slack * limit * scale).all():
                share = float((size / scale.clamp(min=1e-30)).max())
                return Outcome(False, WRONG, f"its {what} is off by {share:.1%} of a row")
    return None


def _race(dispatcher: Dispatcher[Deployment], graphs: dict[str, Callable[[], Results]]) -> Outcome:
    times = interleaved(dispatcher.card.time_us, graphs)
    speedup, (low, _) = median_interval([a / b for a, b in zip(times["theirs"], times["ours"], strict=True)])
    slower = "not faster than vLLM's" if dispatcher.settings.race else KEPT
    return Outcome(low > 1 or slower == KEPT, "faster than vLLM's" if low > 1 else slower, f"{speedup:.2f}x measured")


def _agree(ranks: Sequence[Outcome]) -> Outcome:
    """One rank's refusal holds for all: a step is as slow as its slowest rank, and all must round alike."""
    rank, worst = min(enumerate(ranks), key=lambda pair: (pair[1].used, pair[1].reason not in (KEPT, UNCHECKED)))
    alone = any(other.reason != worst.reason for other in ranks)
    return worst._replace(detail=f"{worst.detail} on rank {rank}".strip()) if alone else worst


def _summary(dispatcher: Dispatcher[Deployment], outcomes: dict[str, Outcome], config: Any) -> str:
    groups: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for name, outcome in outcomes.items():
        target, rows = name.split(":")
        groups[not outcome.used, target, outcome.reason].append(rows + f" ({outcome.detail})" * bool(outcome.detail))
    lines = [
        f"{target} is {'off' if off else 'ACTIVE'}, {reason}: rows {', '.join(rows)}"
        for (off, target, reason), rows in sorted(groups.items())
    ]
    requests = config.compilation_config.decode_cudagraph_capture_request_sizes or ()
    captured = {count * _tokens_verified(config) for count in requests} - set(dispatcher.deployment.rows)
    if missed := [str(rows) for rows in sorted(captured) if rows <= MAX_ROWS]:
        lines.append(f"vLLM also captures steps of {', '.join(missed)} rows, which this export's --rows lacks.")
    if len(winners := sorted(name for name in dispatcher.active if outcomes[name].reason != KEPT)) < len(
        dispatcher.active
    ):
        lines.append(f'To use only what was faster here, give every replica "pin": {json.dumps(winners)}')
    elif dispatcher.settings.race:
        lines.append(f'To make these choices on every replica, set "pin": {json.dumps(winners)}')
    return "\n  ".join(
        [
            f"warpsmith export {dispatcher.export.id[:12]}",
            *lines,
            f"Prefill, mixed batches, other row counts and all above {MAX_ROWS} take vLLM's own path.",
        ]
    )
