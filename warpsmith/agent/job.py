"""Optimizes one target: opens its run, and sets a proposer to work on it. It is `warpsmith optimize` for Python."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from warpsmith.agent import briefing, loop
from warpsmith.agent.budget import Budget
from warpsmith.agent.campaign import Search
from warpsmith.agent.controller import RunController
from warpsmith.agent.models import MODELS, Endpoint
from warpsmith.agent.observer import Observer
from warpsmith.agent.options import Limits, ModelOptions, SearchOptions
from warpsmith.agent.pricing import prices_of
from warpsmith.agent.result import Result, result_of
from warpsmith.errors import InputError
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.options import EvaluatorOptions
from warpsmith.runs import hints
from warpsmith.runs.store import HEADER, Run, as_begun
from warpsmith.targets.target import Target, find_target


def optimize(
    target: str | Path,
    run_dir: str | Path,
    *,
    kernel: str | Path | None = None,
    model: ModelOptions | None = None,
    limits: Limits = Limits(),
    search: SearchOptions = SearchOptions(),
    evaluator: EvaluatorOptions = EvaluatorOptions(),
    observer: Observer | None = None,
) -> Result:
    """`target` is a built-in name or a folder. An existing `run_dir` resumes, and `kernel` starts a new one.

    Without a `model`, the target's shipped series of patches is replayed, or its kernel is only tuned.

    Bad input raises InputError. Once the run has begun, a fault or Ctrl-C gives a result that says so.
    """
    found = find_target(str(target))
    job = Job(model, limits, search, evaluator.resolve(), Observer() if observer is None else observer)
    return job.run(found, Path(run_dir), limits, Path(kernel) if kernel else None)


@contextlib.contextmanager
def opened(
    target: Target, folder: Path, options: Options, observer: Observer, trials: int, study_url: str | None
) -> Iterator[RunController]:
    """The run in that folder, or a new one, with an evaluator for it."""
    target = as_begun(target, folder)
    with (
        Evaluator(target, options) as evaluator,
        Run.open_or_create(folder, target, options.gpu.name, evaluator.source) as run,
    ):
        yield RunController(run, evaluator, observer, trials, study_url)


class Job:
    """What the runs of one command share. Making it checks the user's choices, before any folder is touched."""

    def __init__(
        self, model: ModelOptions | None, limits: Limits, search: SearchOptions, options: Options, observer: Observer
    ) -> None:
        self.options, self.observer, self._search = options, observer, search
        self._hints = list(map(hints.checked, search.hints))
        if self._hints and not model:
            raise InputError("--hint needs --model")
        self._client, self._prices, self._price_note, self._outage_minutes = None, None, "", limits.minutes / 30
        if model:
            endpoint = Endpoint(model.name, model.base_url, model.api_key_env, model.reasoning_effort, model.timeout)
            self._client = MODELS[model.api or ("chat" if model.base_url else "responses")](endpoint)
            self._prices, self._price_note = prices_of(model, endpoint, limits)
            if model.outage_minutes is not None:
                self._outage_minutes = model.outage_minutes

    def run(self, target: Target, folder: Path, limits: Limits, kernel: Path | None = None) -> Result:
        if not (kernel or self._client or target.series.is_dir() or (folder / HEADER).exists()):
            target.require_kernel()
        start = as_begun(target, folder).candidate(kernel)
        search, observer = self._search, self.observer
        with opened(target, folder, self.options, observer, search.trials, search.study_url) as controller:
            run = controller.run
            if kernel and run.entries and not run.find(start):
                raise InputError(f"the run in {folder} started from another kernel than {kernel}; start a new one")
            controller.evaluator.on_progress = observer.progress
            self._introduce(target, folder)
            for text in (text for text in self._hints if text not in hints.read(folder)):
                hints.add(folder, text)
            budget = Budget(run, limits, self._prices)
            ending = loop.optimize(
                controller, budget, self._client, start if kernel else None, lambda run: self._settled(run, limits)
            )
            result = result_of(run, budget, ending)
        observer.ended(result, folder)
        return result

    def _introduce(self, target: Target, folder: Path) -> None:
        gpu, say = self.options.gpu, self.observer.say
        say(f"Optimizing {target.name} for {gpu.name} ({gpu.arch}) in {folder}", "bold")
        say(
            "Times are measured on this machine's GPU."
            if self.options.measure
            else "No GPU is used: times are estimated by a model."
        )
        if self._price_note:
            say(self._price_note)

    def _settled(self, run: Run, limits: Limits) -> Search:
        search = self._search
        named = None if search.examples is None else list(map(Path, search.examples))
        shown = briefing.examples(run, named) if self._client else []
        lineages = search.lineages or max(1, min(4, limits.steps // 40))
        return Search(lineages, search.attempt_steps, search.near_floor, 60 * self._outage_minutes, shown)
