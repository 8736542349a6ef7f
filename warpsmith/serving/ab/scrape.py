"""vLLM's /metrics: its counters of speculative decoding, and what else it tells of the server."""

from collections import Counter

import pydantic
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from warpsmith.errors import InputError

_SPEC = "vllm:spec_decode_num_"
_RATE_SLACK = 0.005


class CountersReset(InputError):
    pass


class DraftCounts(pydantic.BaseModel):
    drafts: float
    """Verify steps of single requests."""
    accepted: list[float]
    """By position: the drafts that were accepted up to and including it."""
    verified: list[float]
    """By position: the drafts that reached it."""

    @property
    def length(self) -> float:
        """Tokens that a verify step gives, its bonus token included."""
        return 1 + sum(self.accepted) / self.drafts if self.drafts else 1

    @property
    def rates(self) -> list[float]:
        """Of the positions that any draft reached."""
        return [taken / tried for taken, tried in zip(self.accepted, self.verified, strict=True) if tried]

    @property
    def looks_synthetic(self) -> bool:
        """vLLM's synthetic sampler accepts always, then sometimes at one position, then never."""
        rates = self.rates
        between = sum(0 < rate < 1 - _RATE_SLACK for rate in rates)
        return self.drafts >= 100 and len(rates) > 2 and rates[0] >= 1 - _RATE_SLACK and not rates[-1] and between <= 1


class Scrape(pydantic.BaseModel):
    counts: DraftCounts | None
    """None if the server does not speculate."""
    generated: float
    hit_tokens: float | None
    """Of prompts, that the prefix cache had."""
    started: float | None
    cache: dict[str, str]

    def hits_since(self, earlier: "Scrape") -> float | None:
        return None if self.hit_tokens is None else self.hit_tokens - (earlier.hit_tokens or 0)

    def since(self, earlier: "Scrape", where: str) -> DraftCounts | None:
        now, then = self.counts, earlier.counts
        same_server = self.started == earlier.started and len(_flat(now)) == len(_flat(then))
        gained = [a - b for a, b in zip(_flat(now), _flat(then), strict=False)]
        if not same_server or min([self.generated - earlier.generated, *gained]) < 0:
            raise CountersReset(
                f"the counters of {where} were reset between two scrapes: the server restarted, "
                "a load balancer answered from another replica, or the scrapes are in the wrong order"
            )
        positions = len(now.accepted) if now else 0
        return now and DraftCounts(drafts=gained[0], accepted=gained[1:][:positions], verified=gained[1:][positions:])


def parse_scrape(text: str, where: str) -> Scrape:
    """The engines of one model are summed."""
    samples = _samples(text, where)
    if not (ours := [sample for sample in samples if sample.name.startswith("vllm:")]):
        raise InputError(
            f"{where} is {'an empty scrape' if not samples else 'a scrape with no vLLM metrics'}; "
            "it must come from the /metrics of a vLLM server that runs without --disable-log-stats"
        )
    if len(models := {sample.labels["model_name"] for sample in ours if "model_name" in sample.labels}) > 1:
        raise InputError(f"{where} mixes the models {', '.join(sorted(models))}; keep the lines of one")
    totals: Counter[tuple[str, str]] = Counter()
    for sample in ours:
        totals[sample.name.removesuffix("_total"), sample.labels.get("position", "")] += sample.value  # type: ignore[assignment]
    return Scrape(
        counts=_counts(totals, where),
        generated=totals["vllm:generation_tokens", ""],
        hit_tokens=totals.get(("vllm:prefix_cache_hits", "")),
        started=next((sample.value for sample in samples if sample.name == "process_start_time_seconds"), None),
        cache=next((dict(sample.labels) for sample in ours if sample.name == "vllm:cache_config_info"), {}),
    )


def _samples(text: str, where: str) -> list[Sample]:
    found: dict[object, Sample] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        try:
            [[sample]] = [family.samples for family in text_string_to_metric_families(line)]
        except (ValueError, IndexError):
            raise InputError(f"{where}:{number}: not a line of a Prometheus scrape: {line[:80]!r}") from None
        if sample.name.startswith(_SPEC) and not 0 <= sample.value < float("inf"):
            raise InputError(f"{where}:{number}: a counter cannot be {sample.value}")
        if found.setdefault((sample.name, *sorted(sample.labels.items())), sample) is not sample:
            raise InputError(f"{where}:{number}: {sample.name} appears twice; a file must hold one scrape")
    return list(found.values())


def _counts(totals: Counter[tuple[str, str]], where: str) -> DraftCounts | None:
    def by_position(kind: str) -> list[float]:
        name = f"{_SPEC}{kind}_tokens_per_pos"
        positions = [str(index) for index in range(sum(each == name for each, _ in totals))]
        if any((name, position) not in totals for position in positions):
            raise InputError(f"{where} lacks some positions of {name}; was it cut short?")
        return [totals[name, position] for position in positions]

    if not any(name.startswith(_SPEC) for name, _ in totals):
        return None
    drafts, accepted, verified = totals[_SPEC + "drafts", ""], by_position("accepted"), by_position("verified")
    if not verified and drafts:  # an older vLLM: only the positions of a draft of mean length are sure to be reached
        reached = round(totals[_SPEC + "draft_tokens", ""] / drafts) or len(accepted)
        verified = [drafts * (position < reached) for position in range(len(accepted))]
    verified = verified or [0] * len(accepted)
    whole = totals.get((_SPEC + "accepted_tokens", ""), sum(accepted))
    if not accepted or len(verified) != len(accepted) or abs(sum(accepted) - whole) > 0.001 * whole:
        raise InputError(f"{where}: its counts by position do not add up to its totals; was it cut short?")
    if any(taken > drafts or (tried and taken > tried) for taken, tried in zip(accepted, verified, strict=True)):
        raise InputError(f"{where} has more accepted drafts than drafts; was it cut short or edited?")
    return DraftCounts(drafts=drafts, accepted=accepted, verified=verified)


def _flat(counts: DraftCounts | None) -> list[float]:
    return [counts.drafts, *counts.accepted, *counts.verified] if counts else []
