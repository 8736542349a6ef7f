"""Finds the best configuration of a kernel for each row bucket, in stored Optuna studies."""

import datetime
import json
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import RDBStorage

from warpsmith.buckets import BUCKETS, bucket_of
from warpsmith.contracts.spec import Case
from warpsmith.errors import GateFailure, ToolFault
from warpsmith.evaluators.evaluator import Evaluator
from warpsmith.evaluators.verdict import CaseResult, Source, Timing, beats, mean_us
from warpsmith.files import digest
from warpsmith.search_spaces.storage import using
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.space import Config

optuna.logging.set_verbosity(optuna.logging.ERROR)
_ABANDONED = datetime.timedelta(minutes=30)
_REPEATS = 8  # suggestions that are tried already or break a constraint, before an untried one is drawn


@dataclass(frozen=True)
class Trial:
    bucket: str
    config: Config
    us: float | None
    """None if it is infeasible."""
    problem: str = ""
    counterexample: dict[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class BucketResult:
    bucket: str
    before: Trial | None
    best: Trial | None
    """None if no configuration passes."""
    trials: list[Trial]


@dataclass(frozen=True)
class Tuning:
    candidate: Candidate
    buckets: list[BucketResult]
    source: Source
    gpu: str


@dataclass(frozen=True)
class Objective:
    """Another time to minimize than that of the contract's cases, for one bucket. Only a winner runs those."""

    name: str
    bucket: str
    us: Callable[[Candidate], float]
    """Raises GateFailure for a kernel that it cannot time."""


def tune(
    evaluator: Evaluator,
    candidate: Candidate,
    storage: Path | str,
    trials: int,
    *,
    deadline: float = math.inf,
    on_trial: Callable[[Trial], None] = lambda trial: None,
    only: Sequence[Case] = (),
    also: Sequence[Case] = (),
    objective: Objective | None = None,
) -> Tuning:
    """Brings each bucket's study up to `trials` evaluated configurations. `deadline` is a time.monotonic().

    With `only`, those cases take the place of the contract's. A winner must pass those of `also` too.
    """
    seed = evaluator.seed_for(candidate)
    results: list[BucketResult] = []
    with using(storage) as studies:
        for bucket in [objective.bucket] if objective else BUCKETS:
            cases = [*also, *(only or evaluator.cases(True, seed))]
            cases = [case for case in cases if bucket_of(case.rows) == bucket]
            if not any(case.timed for case in cases):
                continue
            neighbour = results[-1].best if results else None
            study = _Study(evaluator, candidate, bucket, cases, seed, studies, objective)
            result = study.run(trials, deadline, on_trial, neighbour)
            if result.best and result.best.config:
                candidate = candidate.with_config(evaluator.gpu.name, bucket, result.best.config, evaluator.source)
            results.append(result)
    if not (only or objective):
        candidate = _lent_to_untimed(evaluator, candidate, results, [*also, *evaluator.cases(True, seed)], seed)
    return Tuning(candidate, results, evaluator.source, evaluator.gpu.name)


def _lent_to_untimed(
    evaluator: Evaluator, candidate: Candidate, results: Sequence[BucketResult], cases: Sequence[Case], seed: int
) -> Candidate:
    """A run-time row count also serves buckets with no timed case. Each takes a neighbour's winner that passes."""
    winners = {each.bucket: each.best.config for each in results if each.best and each.best.config}
    served = {bucket_of(case.rows) for case in cases if case.axis in case.scalars}
    names = list(BUCKETS)
    for bucket in (each for each in names if each in served - {result.bucket for result in results}):
        own, place = [case for case in cases if bucket_of(case.rows) == bucket], names.index(bucket)
        for neighbour in sorted(winners, key=lambda each: abs(names.index(each) - place - 0.1))[:2]:
            lent = candidate.with_config(evaluator.gpu.name, bucket, winners[neighbour], evaluator.source)
            if evaluator.check(lent, own, seed)[-1].outcome == "pass":
                candidate = lent
                break
    return candidate


class _Study:
    def __init__(
        self,
        evaluator: Evaluator,
        candidate: Candidate,
        bucket: str,
        cases: Sequence[Case],
        seed: int,
        storage: Any,
        objective: Objective | None,
    ) -> None:
        self.evaluator, self.candidate, self.bucket, self.cases, self.seed = evaluator, candidate, bucket, cases, seed
        self.space, self.objective = evaluator.space(candidate), objective
        self.timed = [case for case in cases if case.timed]
        shapes = objective.name if objective else [asdict(case) for case in self.timed]
        content = digest(evaluator.version(), evaluator.source, candidate.kernel, candidate.space, shapes)[:16]
        self.study = optuna.create_study(
            storage=storage,
            study_name=f"{evaluator.target.name} {evaluator.gpu.name} rows {bucket} {content}",
            sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=0),
            load_if_exists=True,
        )
        self.tried: dict[str, Trial] = {}
        self.shared = isinstance(storage, RDBStorage)
        # One trial's cases do not fill a cluster.
        self.width = max(1, evaluator.options.workers // len(self.timed)) if evaluator.options.ray else 1

    def _refresh(self) -> set[str]:
        """Takes in what is stored, by others too. Returns the configurations that they are working on."""
        since, taken = datetime.datetime.now() - _ABANDONED, set()
        for stored in self.study.get_trials(deepcopy=False):
            if stored.state == optuna.trial.TrialState.COMPLETE and "problem" in stored.user_attrs:
                us = None if stored.user_attrs["problem"] else stored.value
                self.tried[_key(stored.params)] = Trial(self.bucket, stored.params, us, stored.user_attrs["problem"])
            elif stored.state == optuna.trial.TrialState.RUNNING and (stored.datetime_start or since) > since:
                taken.add(_key(stored.params))
        return taken if self.shared else set()

    def run(
        self, trials: int, deadline: float, on_trial: Callable[[Trial], None], neighbour: Trial | None
    ) -> BucketResult:
        current = self.evaluator.config(self.candidate, self.timed[0])
        allowed = [config for config in self.space.configs() if self._allowed(config)]
        random.Random(0).shuffle(allowed)
        first = [config for config in (current, neighbour and neighbour.config) if config in allowed]
        taken = self._refresh()
        while (wanted := min(trials, len(allowed)) - len(self.tried)) > 0 and time.monotonic() < deadline:
            untried = [config for config in allowed if _key(config) not in self.tried]
            # What another has begun is left to it while there is anything else: it may have been killed.
            free = [config for config in untried if _key(config) not in taken] or untried
            asked = [self._next(free, first) for _ in range(min(wanted, self.width, len(free)))]
            for (trial, config), results in zip(asked, self._check([config for _, config in asked]), strict=True):
                on_trial(self._record(trial, config, results))
            taken = self._refresh()
        if self.tried and current in allowed and _key(current) not in self.tried:  # or a slower one could replace it
            on_trial(self._record(*self._next([current], [current]), *self._check([current])))
        best = self._confirm(current, on_trial)
        return BucketResult(self.bucket, self.tried.get(_key(current)), best, list(self.tried.values()))

    def _allowed(self, config: Config) -> bool:
        return not any(self.space.broken_constraint(config, case.dims) for case in self.timed)

    def _ask(self) -> tuple[optuna.Trial, Config]:
        trial = self.study.ask()
        parameters = self.space.parameters.items()
        return trial, {name: trial.suggest_categorical(name, p.values) for name, p in parameters}  # type: ignore[misc]

    def _next(self, free: list[Config], first: Sequence[Config | None]) -> tuple[optuna.Trial, Config]:
        """Takes its configuration out of `free`."""
        queued, repeats = next((config for config in first if config in free), None), 0
        while True:
            if queued is not None or repeats >= _REPEATS:
                self.study.enqueue_trial(free[0] if queued is None else queued)
            trial, config = self._ask()
            if config in free:
                free.remove(config)
                return trial, config
            known, repeats = self.tried.get(_key(config)), repeats + 1
            if not known and self._allowed(config):  # it is under way, and nothing is known of it yet
                self.study.tell(trial, state=optuna.trial.TrialState.FAIL)
                continue
            trial.set_constraint("gates", 0.0 if known and known.us else 1.0)
            self.study.tell(trial, known.us if known and known.us else math.inf)

    def _check(self, configs: Sequence[Config]) -> list[list[CaseResult]]:
        def check(config: Config) -> list[CaseResult]:
            if not self.objective:
                return self.evaluator.check(self._with(config), self.timed, self.seed)
            result = CaseResult(case=self.objective.name)
            try:
                us = self.objective.us(self._with(config))
            except GateFailure as error:
                return [result.stopped("time", "fail", str(error))]
            timing = Timing(case=result.case, us=us, floor_us=0, source="estimated", hardware=self.evaluator.gpu.name)
            return [result.model_copy(update={"timing": timing})]

        if len(configs) == 1:
            return [check(configs[0])]
        with ThreadPoolExecutor(len(configs)) as pool:
            return list(pool.map(check, configs))

    def _record(self, trial: optuna.Trial, config: Config, results: list[CaseResult]) -> Trial:
        last = results[-1]
        if last.outcome == "error":  # says nothing of the configuration, so it is not stored against it
            self.study.tell(trial, state=optuna.trial.TrialState.FAIL)
            raise ToolFault(last.problem)
        problem = "" if last.outcome == "pass" else f"{last.gate} gate: {last.problem.splitlines()[0]}"
        us = None if problem else mean_us(result.timing for result in results if result.timing)
        trial.set_user_attr("problem", problem)
        trial.set_constraint("gates", float(bool(problem)))
        self.study.tell(trial, math.inf if us is None else us)
        self.tried[_key(config)] = Trial(self.bucket, config, us, problem, last.counterexample)
        return self.tried[_key(config)]

    def _confirm(self, current: Config, on_trial: Callable[[Trial], None]) -> Trial | None:
        """The fastest that also passes the bucket's untimed and hidden cases. On a GPU, it must beat the noise."""
        feasible = sorted((t for t in self.tried.values() if t.us), key=lambda t: (t.us, t.config != current))
        present = next((trial for trial in feasible if trial.config == current), None)
        for trial in feasible:
            rivals = {"current": self._with(current)} if present and trial != present and not self.objective else {}
            results = self.evaluator.check(self._with(trial.config), self.cases, self.seed, rivals)
            if results[-1].outcome != "pass":
                self.study.enqueue_trial(trial.config)
                on_trial(self._record(*self._ask(), results))
                present = None if trial == present else present
            elif not rivals or beats([result.timing for result in results if result.timing], "current"):
                return trial
        return next((trial for trial in feasible if self.tried[_key(trial.config)].us), None)

    def _with(self, config: Config) -> Candidate:
        return self.candidate.with_config(self.evaluator.gpu.name, self.bucket, config, self.evaluator.source)


def _key(config: Config) -> str:
    return json.dumps(config, sort_keys=True)
