"""How often a draft is accepted at each position: from vLLM's counters, or from a synthetic length."""

import time
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.serving.ab.endpoint import Endpoint, is_address
from warpsmith.serving.ab.scrape import DraftCounts, Scrape, parse_scrape

MIN_SAMPLES = 30
"""Drafts that must have reached a position before it counts as covered."""


@dataclass(frozen=True)
class Acceptance:
    rates: list[float]
    """By position: the chance that it and all before it are accepted. Nothing is known beyond the last."""
    origin: str
    synthetic: bool


def synthetic(length: float, positions: int) -> Acceptance:
    """As vLLM's synthetic sampler: certain, then one fraction, then never."""
    if not 1 <= length <= positions + 1:
        raise InputError(f"with at most {positions} drafts, --acceptance-length must be from 1 to {positions + 1}")
    rates = [min(1, max(0, length - 1 - position)) for position in range(positions)]
    return Acceptance(rates, f"SYNTHETIC, a length of {length:g}", True)


def from_counts(counts: DraftCounts | None, where: str) -> Acceptance:
    if not counts:
        raise InputError(f"{where} has no counters of speculative decoding; the server must run with drafts")
    covered = takewhile(lambda pair: pair[1] >= MIN_SAMPLES, zip(counts.accepted, counts.verified, strict=True))
    # Positions are reached by different drafts under a schedule, so a later rate can come out higher by chance.
    if not (rates := list(accumulate((taken / tried for taken, tried in covered), min))):
        raise InputError(
            f"{where} counts {counts.drafts:g} drafts, and {MIN_SAMPLES} are needed; send it traffic first"
        )
    origin = f"{counts.drafts:,.0f} drafts counted by {where}"
    if counts.looks_synthetic:
        origin = f"SYNTHETIC by its look, all or nothing at each position: {origin}"
    return Acceptance(rates, origin, counts.looks_synthetic)


def from_metrics(source: str, since: Path | None, window_seconds: float, key: str) -> Acceptance:
    """From the server's start, from an earlier scrape, or over the next seconds."""
    if window_seconds and (since or not is_address(source)):
        raise InputError("--window needs an address in --metrics, and cannot go with --since")
    endpoint = Endpoint(source, key)
    where = f"{endpoint}/metrics" if is_address(source) else source

    def read() -> Scrape:
        return endpoint.scrape() if is_address(source) else parse_scrape(read_text(Path(source)), source)

    earlier = parse_scrape(read_text(since), str(since)) if since else read() if window_seconds else None
    time.sleep(window_seconds)
    if not earlier:
        return from_counts(read().counts, where)
    return from_counts(
        read().since(earlier, where), where + (f" since {since}" if since else f" in {window_seconds:g} s")
    )
