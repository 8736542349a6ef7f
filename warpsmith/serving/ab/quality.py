"""Whether the candidate answers as the baseline does, to within the baseline's disagreement with itself."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Literal

import pydantic

from warpsmith.serving.ab.results import Answers, Load, Request, Result

NOISE_MULTIPLE = 3
MEAN_SLACK, WORST_SLACK = 0.05, 2.0
"""In nats. A baseline may repeat itself exactly, and a right kernel still rounds in other places than it does."""
LEAST_AGREEMENT = 0.6
"""Of the baseline's with itself. One near-tie parts two right replies for good, so it cannot be near 1."""
_SIGNAL = 0.2  # the agreement with itself below which a baseline shows nothing
_CHARACTERS = 128  # of a reply, about as many as a probe has
_Pairs = Sequence[tuple[Request, Request]]


class Quality(pydantic.BaseModel):
    verdict: Literal["pass", "fail", "unchecked"]
    detail: str


def judge(baseline: Result, first: Load, candidate: Result, second: Load, synthetic: bool) -> Quality:
    """`synthetic` is of the timed runs, whose replies stand in where a result has no answers to the probes."""
    a, b = baseline.answers_to(first), candidate.answers_to(second)
    if a and b and a.content == b.content:
        return _of_probes(a, b)
    greedy = first.temperature == second.temperature == 0 and first.content == second.content
    old, new = _timed_replies(baseline, first), _timed_replies(candidate, second)
    if first.kind == "prompts" and greedy and old and new and not synthetic:
        return _together([_agreement(_paired(old[0], old[-1]), _paired(old[0], new[0]))])
    return Quality(verdict="unchecked", detail="the two sides have not answered the same questions")


def _of_probes(a: Answers, b: Answers) -> Quality:
    own, across = _paired(*a.decoded), _paired(a.decoded[0], b.decoded[0])
    checks = []
    if [token for token, _ in a.forced[0]] == [token for token, _ in b.forced[0]] and a.forced[0]:
        gaps = (
            [abs(x[1] - y[1]) for x, y in zip(a.forced[0], each, strict=False)] for each in (a.forced[1], b.forced[0])
        )
        checks.append(_within("forced tokens", *gaps))
    # Forced tokens go through the prefill, and so say nothing of the decode kernels.
    by_logprobs = _lists_alternatives(a) and _lists_alternatives(b)
    if by_logprobs:
        checks.append(_within("decoded tokens", list(_gaps(own)), list(_gaps(across))))
    if not (a.synthetic or b.synthetic):
        checks.append(_greedy(b.decoded[0], a.decoded[0]) if by_logprobs else _agreement(own, across))
    elif not by_logprobs:
        detail = "acceptance is synthetic, and the servers give no log-probabilities; compare them without it"
        checks.append(Quality(verdict="unchecked", detail=detail))
    lost = sum(bool(theirs.error) for _, theirs in across)
    if lost > sum(bool(again.error) for _, again in own):
        error = next(theirs.error for _, theirs in across if theirs.error)
        checks.append(Quality(verdict="fail", detail=f"{lost} of {len(across)} questions got no answer: {error}"))
    return _together(checks)


def _lists_alternatives(answers: Answers) -> bool:
    """Without them, another token that is as likely could be any token."""
    return any(len(likeliest) > 1 for request in answers.decoded[0] for _, likeliest in request.logprobs[1:])


def _together(checks: Sequence[Quality]) -> Quality:
    worst = min((check.verdict for check in checks), key=("fail", "unchecked", "pass").index)
    return Quality(
        verdict=worst, detail="; ".join(check.detail for check in checks if check.verdict == worst and check.detail)
    )


def _timed_replies(result: Result, load: Load) -> list[list[Request]]:
    return [[request for request in run.requests if not request.probe] for run in result.finished(load)]


def _paired(baseline: Sequence[Request], other: Sequence[Request]) -> _Pairs:
    """Where the baseline has an answer."""
    by_task = {request.task: request for request in other}
    return [(request, by_task[request.task]) for request in baseline if not request.error and request.task in by_task]


def _gaps(pairs: _Pairs) -> Iterator[float]:
    """At each position that both reached through the same tokens: how far they differ on either's likeliest token."""
    for one, other in pairs:
        for (token, ours), (their_token, theirs) in zip(one.logprobs, other.logprobs, strict=False):
            yield max(_gap(ours, theirs), _gap(theirs, ours))
            if token != their_token:
                break


def _gap(ours: dict[str, float], theirs: dict[str, float]) -> float:
    """A token that is not among their likeliest is at most as likely as the last of those."""
    best = max(ours, key=ours.__getitem__)
    if best in theirs:
        return abs(ours[best] - theirs[best])
    return max(0, ours[best] - min(theirs.values()))


def _greedy(candidate: Sequence[Request], baseline: Sequence[Request]) -> Quality:
    """A faulty sampler gives wrong tokens, with the right log-probabilities."""

    def share_of_others(requests: Sequence[Request]) -> float:
        positions = [position for request in requests for position in request.logprobs]
        return statistics.fmean(
            max(likeliest.values()) - likeliest[token] > MEAN_SLACK for token, likeliest in positions
        )

    if (share := share_of_others(candidate)) > 0.02 + NOISE_MULTIPLE * share_of_others(baseline):
        return Quality(verdict="fail", detail=f"{share:.0%} of its greedy tokens are not its likeliest")
    return Quality(verdict="pass", detail="")


def _within(what: str, own: Sequence[float], across: Sequence[float]) -> Quality:
    if not across:
        return Quality(verdict="unchecked", detail=f"there are no {what} to compare")
    (noise, worst_noise), (mean, worst) = ((statistics.fmean(each), max(each)) for each in (own or [0], across))
    limit, worst_limit = MEAN_SLACK + NOISE_MULTIPLE * noise, WORST_SLACK + NOISE_MULTIPLE * worst_noise
    detail = (
        f"log-probabilities of {len(across)} {what} differ by {mean:.3f} on average and {worst:.2f} at most, "
        f"where {limit:.3f} and {worst_limit:.2f} are allowed"
    )
    return Quality(verdict="pass" if mean <= limit and worst <= worst_limit else "fail", detail=detail)


def _agreement(own: _Pairs, across: _Pairs) -> Quality:
    itself, theirs = _common_share(own), _common_share(across)
    if itself < _SIGNAL:
        return Quality(verdict="unchecked", detail="the baseline's greedy replies are empty, or differ from its own")
    detail = f"greedy replies agree for {theirs:.0%} of their length, and the baseline's with its own for {itself:.0%}"
    return Quality(verdict="pass" if theirs >= LEAST_AGREEMENT * itself else "fail", detail=detail)


def _common_share(pairs: _Pairs) -> float:
    """How much of a reply comes before its first difference, on average."""
    shares = []
    for one, other in (pair for pair in pairs if pair[0].whole_text):
        same = [a == b for a, b in zip_longest(one.whole_text[:_CHARACTERS], other.whole_text[:_CHARACTERS])]
        shares.append([*same, False].index(False) / len(same))
    return statistics.fmean(shares or [0])
