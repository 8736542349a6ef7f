"""What a decode step takes, from measured serving runs. `kernel_times` has it from the evaluator."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.search_spaces.drafts import FAST_ROWS, Backend, Shape
from warpsmith.serving.ab.report import draft_counts, summary
from warpsmith.serving.ab.results import Load, Result
from warpsmith.serving.ab.saved import read_pair, read_result

ASSUMED_DRAFTER_SHARE = 0.1
_Key = tuple[int, int | str]
"""A batch size, and its drafts; or "off" where a schedule turns them off; or "stock" for none on vLLM's stock path."""


@dataclass(frozen=True)
class Drafter:
    """The drafter's time in a step. Without the user's figure, it is an assumption."""

    ms: float | None = None
    ms_a_draft: float = 0

    def cost(self, shape: Shape, target_ms: float) -> float:
        fixed = ASSUMED_DRAFTER_SHARE * target_ms if self.ms is None else self.ms
        return fixed + self.ms_a_draft * shape.block if shape.block else 0

    @property
    def origin(self) -> str:
        fixed = f"ASSUMED to be {ASSUMED_DRAFTER_SHARE:.0%} of the target's step; give --drafter-ms"
        given = fixed if self.ms is None else f"{self.ms:g} ms a step, as you gave it"
        return given + f", and {self.ms_a_draft:g} ms for each draft" * bool(self.ms_a_draft)


def measured_step(result: Result, load: Load) -> tuple[float, float] | None:
    """Tokens and milliseconds of a step."""
    if not (rate := summary(result, load).figures.get("decode_tps")):
        return None
    tokens = counts.length if (counts := draft_counts(result, load)) else 1
    return tokens, 1e3 * tokens / rate.value


class MeasuredSteps:
    """Only at the batch sizes and counts that were run. Nothing is interpolated."""

    def __init__(self, paths: Sequence[Path], drafter: Drafter, backend: Backend) -> None:
        self._drafter, self._backend = drafter, backend
        self._times: dict[_Key, list[float]] = defaultdict(list)
        results = [each for path in paths for each in (read_pair(path) if path.is_dir() else [read_result(path)])]
        for what in ("gpus", "gpu", "model"):
            if len(values := {getattr(each.facts, what) for each in results} - {None}) > 1:
                raise InputError(f"the measured runs differ in {what}: {', '.join(sorted(map(str, values)))}")
        owners: dict[_Key, Result] = {}
        for result, load in ((each, load) for each in results for load in each.loads):
            if (step := measured_step(result, load)) and (key := self._key(result, load)):
                if (other := owners.setdefault(key, result)).origin != result.origin:
                    raise InputError(
                        f"{other.name} and {result.name} both ran batch {key[0]} with {key[1]} drafts; "
                        "give --measured the files of one deployment"
                    )
                self._times[key].append(step[1])
        if not self._times:
            raise InputError("the measured results have no finished run with a full batch: a fixed load, or --prompts")
        runs = ", ".join(
            f"{batch} x {drafts}" for batch, drafts in sorted(self._times, key=lambda key: (key[0], str(key[1])))
        )
        self.origin = f"measured, in {', '.join(map(str, paths))} (batch x drafts: {runs})"

    def _key(self, result: Result, load: Load) -> _Key | None:
        if load.kind not in ("fixed", "prompts"):  # agents pause and fork, so their number is not the batch
            return None
        if (drafts := result.facts.drafts) is None:
            raise InputError(f"{result.name} does not say how many drafts it ran with; measure it with --fact drafts=N")
        if not drafts:
            return load.concurrency, "stock" if result.name == "stock" and self._backend != "stock" else 0
        counts, runs = draft_counts(result, load), result.finished(load)
        if runs and all(run.counts and not any(run.counts.verified) for run in runs):
            return load.concurrency, "off"
        # A schedule can give this batch fewer drafts than the server's count.
        whole = counts and len(counts.verified) == drafts and counts.verified[-1] > counts.drafts / 2
        return (load.concurrency, drafts) if whole else None

    def __call__(self, shape: Shape) -> float | None:
        if shape.is_off and (times := self._times.get((shape.batch, "off"))):
            return statistics.fmean(times)
        leaves = shape.is_off and self._backend == "latency_specialized"
        if not (times := self._times.get((shape.batch, "stock" if leaves else shape.drafts))):
            return None
        ms = statistics.fmean(times)
        if shape.drafts:  # a run with drafts holds the drafter's time
            return ms + self._drafter.ms_a_draft * (shape.block - shape.drafts)
        return ms + self._drafter.cost(shape, ms)


class GivenSteps:
    """Whole steps as the user knows them, the drafter included."""

    def __init__(self, text: str, batches: Sequence[int], backend: Backend) -> None:
        self._backend, self._times, self._any = backend, dict[_Key, float](), None
        for part in text.lower().replace(" ", "").split(","):
            match = re.fullmatch(r"(?:(?:(\d{1,4})x)?(\d{1,2}|off)=)?(\d+\.?\d*|\.\d+)(?:ms)?", part)
            if not match or not 0 < (ms := float(match[3])) < math.inf or (not match[2] and "," in text):
                raise InputError(
                    f"--step-ms {text!r} must be milliseconds, as in 7.1; or by drafts, as in 0=5.2,7=7.1; "
                    "or by batch size and drafts, as in 1x7=7.1,16xoff=14"
                )
            if not match[2]:
                self._any = ms
            for batch in ([int(match[1])] if match[1] else batches) if match[2] else ():
                if (key := (batch, int(match[2]) if match[2] != "off" else "off")) in self._times:
                    raise InputError(f"--step-ms {text!r} gives batch {key[0]} with {key[1]} drafts twice")
                self._times[key] = ms
        flat = ", and ASSUMED to be the same for each count of drafts and batch size" * bool(self._any)
        self.origin = f"{text} ms, as you gave it{flat}"

    def __call__(self, shape: Shape) -> float | None:
        if self._any and shape.drafts and (self._backend == "stock" or shape.rows <= FAST_ROWS):
            return self._any
        return self._times.get((shape.batch, "off" if shape.is_off else shape.drafts))
