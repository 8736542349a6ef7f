"""The start-up check: each kernel against the op that it would replace, for numbers and for speed."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from warpsmith.device.rounds import interleaved, median_interval
from warpsmith.serving.deployment import MAX_ROWS, Step, choice_name
from warpsmith.serving.plugin.board import Board
from warpsmith.serving.plugin.requirements import UnmetRequirements, unverified_mode

logger = init_logger("vllm.warpsmith")  # vLLM shows only the loggers under its own name
Results = dict[str, torch.Tensor]
# Both sides round to BF16, in different places. These catch a wrong kernel; the gates hold the tight bound.
MAX_NORM_ERROR, MAX_ELEMENT_ERROR = 2**-5, 2**-4
WRONG, UNCHECKED, MISLAID = FAULTS = ("WRONG NUMBERS", "the check failed", "the tensors are laid out otherwise")


@dataclass(frozen=True)
class Trial:
    reset: Callable[[], None]
    run: Callable[[], Results]
    """Goes through the real call site, which the board sends to our kernel or to vLLM's."""


class Seam(Protocol):
    target: str

    def obstacle(self, step: Step) -> str | None: ...
    def trial(self, step: Step) -> AbstractContextManager[Trial]: ...


class Outcome(NamedTuple):
    used: bool
    reason: str
    detail: str = ""


def choose(board: Board, seams: Sequence[Seam], config: Any) -> dict[str, Outcome]:
    """Switches on what wins on every rank, and logs it."""
    with torch.no_grad():
        own = dict(_judge_all(board, {seam.target: seam for seam in seams}, config))
    board.card.release()
    group = get_tp_group()
    ranks: list[Any] = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(ranks, (board.export.id, own), group=group.cpu_group)
        if len({export for export, _ in ranks}) > 1:
            raise UnmetRequirements(["the ranks have different exports installed"])
        ranks = [outcomes for _, outcomes in ranks]
    agreed = {name: _agree([outcomes[name] for outcomes in ranks]) for name in own}
    if refused := [name for name in board.settings.pin or () if not agreed[name].used]:
        raise UnmetRequirements([f"{name} is pinned, but: {'; '.join(agreed[name][1:])}" for name in refused])
    board.active = {name for name, outcome in agreed.items() if outcome.used}
    board.launches.clear()
    if group.rank_in_group == 0:
        (logger.info if board.active else logger.warning)("%s", _summary(board, agreed))
    return agreed


def _judge_all(board: Board, seams: dict[str, Seam], config: Any) -> Iterator[tuple[str, Outcome]]:
    settings, mode = board.settings, unverified_mode(config)
    verified = 1 + (config.speculative_config.num_speculative_tokens if config.speculative_config else 0)
    for target in board.targets:
        steps = {choice_name(target, step): step for step in reversed(board.deployment.steps())}
        for name, step in sorted(steps.items(), key=lambda item: item[1][::-1]):
            if settings.targets is not None and target not in settings.targets:
                reason: str | None = "left out of targets"
            elif settings.pin is not None and name not in settings.pin:
                reason = "not pinned"
            elif step.tokens not in (1, verified):
                reason = f"the server verifies {verified} tokens a request"
            elif target not in seams:
                reason = mode or "this decode backend has no seam for it"
            else:
                reason = mode or seams[target].obstacle(step)
            yield name, Outcome(False, reason) if reason else _judge(board, seams[target], step)


def _judge(board: Board, seam: Seam, step: Step) -> Outcome:
    name = choice_name(seam.target, step)

    def side(active: set[str], trial: Trial) -> Callable[[], Results]:
        def work() -> Results:
            board.active, board.step = active, step
            return trial.run()

        trial.reset()
        return board.card.capture(work)

    try:
        board.load(seam.target, step)
        with seam.trial(step) as trial:
            graphs = {"theirs": side(set(), trial), "ours": side({name}, trial)}
            results = {}
            for who, replay in graphs.items():
                trial.reset()
                results[who] = {what: tensor.to(torch.float32, copy=True) for what, tensor in replay().items()}
            if not board.launches[name]:
                return Outcome(False, MISLAID)
            if difference := _difference(results["ours"], results["theirs"]):
                return Outcome(False, WRONG, difference)
            return Outcome(True, "pinned") if board.settings.pin is not None else _race(board, graphs)
    except Exception as error:  # the other ranks are waiting to hear from this one
        logger.debug("the check of %s failed", name, exc_info=True)
        return Outcome(False, UNCHECKED, repr(error)[:300])
    finally:
        board.active, board.step = set(), None


def _difference(ours: Results, theirs: Results) -> str | None:
    for what, expected in theirs.items():
        error = ours[what] - expected
        for order, limit in ((2, MAX_NORM_ERROR), (torch.inf, MAX_ELEMENT_ERROR)):
            size, scale = (torch.linalg.vector_norm(each, order, dim=-1) for each in (error, expected))
            if not (size <= limit * scale).all():
                return f"its {what} is off by {float((size / scale.clamp(min=1e-30)).max()):.1%} of a row"
    return None


def _race(board: Board, graphs: dict[str, Callable[[], Results]]) -> Outcome:
    times = interleaved(board.card.time_us, graphs)
    speedup, (low, _) = median_interval([a / b for a, b in zip(times["theirs"], times["ours"], strict=True)])
    return Outcome(low > 1, "faster than vLLM's" if low > 1 else "not faster than vLLM's", f"{speedup:.2f}x measured")


def _agree(ranks: Sequence[Outcome]) -> Outcome:
    """One rank's refusal holds for all: a step is as slow as its slowest rank, and all must round alike."""
    for rank, outcome in enumerate(ranks):
        if not outcome.used:
            alone = any(other.used for other in ranks)
            return outcome._replace(detail=f"{outcome.detail} on rank {rank}".strip()) if alone else outcome
    return ranks[0]


def _summary(board: Board, outcomes: dict[str, Outcome]) -> str:
    groups: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for name, outcome in outcomes.items():
        target, rows = name.split(":")
        groups[not outcome.used, target, outcome.reason].append(rows + f" ({outcome.detail})" * bool(outcome.detail))
    lines = [
        f"{target} is {'off' if off else 'ACTIVE'}, {reason}: rows {', '.join(rows)}"
        for (off, target, reason), rows in sorted(groups.items())
    ]
    return "\n  ".join(
        [
            f"warpsmith export {board.export.id[:12]}",
            *lines,
            f"Prefill, mixed batches, other row counts and all above {MAX_ROWS} take vLLM's own path.",
            f'To make these choices on every replica, set "pin": {json.dumps(sorted(board.active))}',
        ]
    )
