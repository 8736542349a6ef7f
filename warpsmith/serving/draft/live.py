"""Searches speculative settings on the user's own server, which is started and stopped for each trial."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import optuna

from warpsmith.errors import InputError
from warpsmith.files import digest
from warpsmith.search_spaces.drafts import FAST_ROWS, Choice, Goal, Point, Shape, judged, point_at
from warpsmith.search_spaces.storage import open_storage
from warpsmith.serving.ab.endpoint import ServerFault
from warpsmith.serving.ab.facts import COMPILATION, SPECULATIVE
from warpsmith.serving.ab.launcher import Launch, OutOfTime, deadline_in
from warpsmith.serving.ab.loads import Workload
from warpsmith.serving.ab.report import draft_counts, summary
from warpsmith.serving.ab.results import Result
from warpsmith.serving.ab.runner import Runner, Side
from warpsmith.serving.ab.saved import read_result
from warpsmith.serving.draft.plan import compilation_config, speculative_config
from warpsmith.serving.draft.step_times import measured_step

LOSSLESS = {"draft_sample_method": ("greedy", "probabilistic"), "rejection_sample_method": ("standard", "block")}
"""They change how often drafts are accepted, and not the distribution of the output."""
_NEVER = 0
Params = dict[str, Any]


@dataclass(frozen=True)
class LiveSearch:
    goal: Goal
    side: Side
    workloads: Sequence[Workload]
    """One for each batch size."""
    base: Mapping[str, Any]
    gpus: int
    folder: Path
    say: Callable[[str], None]
    status: Callable[[str], None]
    synthetic_length: float | None = None

    def run(self, gpu_hours: float, trials: int) -> tuple[list[Choice], str]:
        """The trials so far, stored ones included, and why it stopped. No speculation is the first."""
        loads = [each.load.model_dump() for each in self.workloads]
        name = digest(self.side.origin, loads, self.base, self.synthetic_length, repr(self.goal))[:16]
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=0)
        study = optuna.create_study(
            storage=open_storage(self.folder / "studies.log"),
            study_name=f"live {name}",
            sampler=sampler,
            direction="maximize",
            load_if_exists=True,
        )
        done = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
        tried = {digest(t.params): Choice(**t.user_attrs["choice"]) for t in done if "choice" in t.user_attrs}
        space, stopped = self._space(), ""
        try:
            while not (stopped := self._should_stop(len(tried), min(trials, len(space)), gpu_hours)):
                untried = [params for params in space if digest(params) not in tried]
                trial = self._ask(study, untried, forced=len(tried) < 2, tried=tried)
                choice = self._try(trial.params, f"{name}-{digest(trial.params)[:8]}", gpu_hours)
                trial.set_user_attr("choice", choice.model_dump())
                _tell(study, trial, choice)
                tried[digest(trial.params)] = choice
                outcome = choice.problem or f"{choice.tps:.1f} tok/s"
                self.say(f"{choice.block} drafts {' '.join(choice.options.values())}: {outcome}")
        except OutOfTime:
            stopped = f"the budget of {gpu_hours:g} GPU-hours ran out during a trial"
        except KeyboardInterrupt:
            stopped = "interrupted"
        return list(tried.values()), stopped

    def results(self) -> list[Result]:
        return [read_result(path) for path in sorted(self.folder.glob("trials/*.json"))]

    def spent(self) -> float:
        """GPU-hours, of every trial in the folder."""
        return self.gpus * sum(result.held_seconds for result in self.results()) / 3600

    def _should_stop(self, tried: int, wanted: int, gpu_hours: float) -> str:
        if tried >= wanted:
            return f"{tried} trials are done"
        longest = self.gpus * max((result.held_seconds for result in self.results()), default=0) / 3600
        return f"another trial would pass the budget of {gpu_hours:g} GPU-hours" * (self.spent() + longest >= gpu_hours)

    def _sampling(self) -> Mapping[str, tuple[str, ...]]:
        """Greedy requests, a synthetic sampler and a drafter with no probabilities leave nothing to choose."""
        greedy = all(each.load.temperature == 0 for each in self.workloads)
        lookup = str(self.base.get("method")).startswith(("ngram", "suffix"))
        return {} if greedy or lookup or self.synthetic_length else LOSSLESS

    def _off_from(self) -> list[int]:
        return [_NEVER, *list(self.goal.batches)[1:]]

    def _space(self) -> list[Params]:
        """No speculation first, then the most drafts for as long as they stay on the fast path."""
        space: list[Params] = [
            {"drafts": drafts, "off_from": off}
            for drafts in range(self.goal.max_drafts, 0, -1)
            for off in self._off_from()
        ]
        for name, values in self._sampling().items():
            space = [params | {name: value} for params in space for value in values]

        def misfits(params: Params) -> int:
            limit = FAST_ROWS if self.goal.backend == "latency_specialized" else 1 << 30
            return sum(bool(s.drafts) != (s.batch * (s.block + 1) <= limit) for s in self._shapes(params))

        return [{"drafts": 0}, *sorted(space, key=misfits)]

    def _ask(
        self, study: optuna.Study, untried: list[Params], forced: bool, tried: Mapping[str, Choice]
    ) -> optuna.Trial:
        """A trial costs minutes of many GPUs, so a repeated suggestion is told what it gave before."""
        for attempt in range(1000):
            if forced or attempt >= 8:
                study.enqueue_trial(untried[0])
            trial = study.ask()
            if trial.suggest_int("drafts", 0, self.goal.max_drafts):
                trial.suggest_categorical("off_from", self._off_from())
                for name, values in self._sampling().items():
                    trial.suggest_categorical(name, values)
            if trial.params in untried:
                break
            _tell(study, trial, tried[digest(trial.params)])
        return trial

    def _shapes(self, params: Params) -> list[Shape]:
        block, off = params["drafts"], params.get("off_from", _NEVER)
        return [Shape(batch, block * (off == _NEVER or batch < off), block) for batch in self.goal.batches]

    def _try(self, params: Params, name: str, gpu_hours: float) -> Choice:
        block, shapes, launch = params["drafts"], self._shapes(params), self.side.launch
        options = {key: value for key, value in params.items() if key in LOSSLESS}
        config = speculative_config(self.base, shapes, options) or {}
        if config and self.synthetic_length:
            length = min(self.synthetic_length, block + 1)
            config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
        assert isinstance(launch, Launch)
        command = launch.command.merged(config, *SPECULATIVE)
        command = command.merged(compilation_config(shapes), *COMPILATION)
        side = replace(self.side, name=f"{block} drafts", launch=replace(launch, command=command))
        # A new file for each attempt: the failed requests of an earlier one stay on record, and do not count here.
        runner = Runner(side, self.workloads, self.folder / "trials" / f"{name}-{time.time_ns()}.json", self.status)
        try:
            with deadline_in((gpu_hours - self.spent()) * 3600 / self.gpus):
                runner.run(0)
            return judged(self.goal, block, [self._point(runner.result, i, s) for i, s in enumerate(shapes)], options)
        except InputError as error:
            if not block:
                raise  # not the settings' fault, so every trial would meet it
            return Choice(block=block, options=options, problem=str(error))

    def _point(self, result: Result, index: int, shape: Shape) -> Point:
        load = result.loads[index]
        if (found := summary(result, load)).failed:
            raise ServerFault(f"{found.failed} of {found.requests} requests failed: {found.failures}")
        if not (step := measured_step(result, load)):
            raise ServerFault(f"no reply at batch {shape.batch} had a second token")
        if shape.drafts and not draft_counts(result, load):
            raise ServerFault("the server counted no drafts; does it take --speculative-config, and keep its metrics?")
        tokens, ms = step if shape.drafts else (1, step[1] / step[0])  # the ends of a run have smaller batches
        return point_at(shape, self.goal.backend, tokens, ms)


def _tell(study: optuna.Study, trial: optuna.Trial, choice: Choice) -> None:
    trial.set_constraint("bounds", float(choice.tps is None))
    study.tell(trial, choice.tps or 0)
