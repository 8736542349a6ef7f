"""Runs loads on deployments in turn, and saves each run as it ends."""

import contextlib
import datetime
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warpsmith.errors import InputError
from warpsmith.serving.ab import bench, client, facts, probes
from warpsmith.serving.ab.endpoint import Endpoint, ServerFault
from warpsmith.serving.ab.launcher import Launch
from warpsmith.serving.ab.loads import Workload
from warpsmith.serving.ab.prefix_cache import settle_warmth
from warpsmith.serving.ab.report import summary
from warpsmith.serving.ab.results import Request, Result, Run, reasons
from warpsmith.serving.ab.saved import read_result
from warpsmith.serving.ab.scorer import score
from warpsmith.serving.ab.scrape import Scrape
from warpsmith.serving.ab.traffic import ChatRequest, Task, Turn

_CACHEABLE_TOKENS = 64
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Side:
    name: str
    endpoint: Endpoint
    launch: Launch | None = None
    """If it is given, the endpoint's address comes from it."""
    told: Mapping[str, Any] = field(default_factory=dict)
    bench_arguments: tuple[str, ...] = ()
    quality_prompts: int = 0
    """With none, its quality is not checked."""
    strict_plugin: bool = False

    @property
    def origin(self) -> str:
        return str(self.launch.command if self.launch else self.endpoint)


class Runner:
    """Of one side. It goes on with the file at `path`, if that is of the same deployment and loads."""

    def __init__(self, side: Side, workloads: Sequence[Workload], path: Path, status: Callable[[str], None]) -> None:
        self._side, self._workloads, self._path, self._status = side, workloads, path, status
        self.result = Result(name=side.name, origin=side.origin, loads=[each.load for each in workloads])
        if path.exists():
            stored = read_result(path)
            if stored.runs and (stored.origin, stored.loads) != (self.result.origin, self.result.loads):
                raise InputError(f"{path} holds runs of another deployment or load; choose another --out")
            self.result = stored if stored.runs else self.result
        if any(each.load.kind == "fixed" for each in workloads):
            bench.find_vllm()

    def check(self) -> None:
        """Before anything is spent on the other side."""
        if not self._side.launch:
            self._learn(self._side.endpoint)

    def run(self, repeat: int) -> None:
        """A server that we launch starts afresh for each repeat, since its speed may differ from start to start."""
        done = {run.load for run in self.result.runs if run.repeat == repeat and not run.problem}
        due, launch = [each for each in self._workloads if each.load.name not in done], self._side.launch
        probed = self._workloads if self._side.quality_prompts else []
        unprobed = [each for each in probed if not self.result.answers_to(each.load)]
        real = facts.with_real_acceptance(launch.command) if launch else None
        if due or (unprobed and not real):
            with self._held(launch, str(repeat + 1)) as (endpoint, plugin):
                scrapes = self._learn(endpoint, plugin)
                for workload in due:
                    self._status(f"{self._side.name}: {workload.load.name}, run {repeat + 1}")
                    self._run(endpoint, workload, repeat, scrapes)
                for workload in unprobed if not real else ():
                    self._ask(endpoint, workload, summary(self.result, workload.load).synthetic_acceptance)
        if unprobed and launch and real:  # synthetic acceptance changes the text
            with self._held(replace(launch, command=real), "quality") as (endpoint, _):
                for workload in unprobed:
                    self._ask(endpoint, workload, synthetic=False)

    def score(self, command: str) -> None:
        for workload in (each for each in self._workloads if each.load.kind == "prompts"):
            for run in self.result.runs_of(workload.load):
                self._status(f"{self._side.name}: scoring {run.load}, run {run.repeat + 1}")
                score(command, list(workload.tasks(run.repeat)), run.requests)
                self.result.save(self._path)

    def _ask(self, endpoint: Endpoint, workload: Workload, synthetic: bool) -> None:
        self._status(f"{self._side.name}: checking its quality under {workload.load.name}")
        answers = probes.ask(endpoint, workload, self._side.quality_prompts, synthetic)
        endpoint.get("/v1/models")  # one that has died stops the comparison, and is asked again when that goes on
        self.result.answers.append(answers)

    @contextlib.contextmanager
    def _held(self, launch: Launch | None, label: str) -> Iterator[tuple[Endpoint, str | None]]:
        """With what is active of our plugin."""
        side, began = self._side, time.monotonic()
        self._status(f"{side.name}: starting")
        log = self._path.with_name(f"{self._path.stem}-{label}.log")
        try:
            with launch.running(side.endpoint, log) if launch else contextlib.nullcontext() as started:
                plugin = facts.active_plugin(launch.command, log, strict=side.strict_plugin) if launch else None
                yield started or replace(side.endpoint), plugin
        finally:
            self.result.held_seconds += time.monotonic() - began
            self.result.save(self._path)

    def _learn(self, endpoint: Endpoint, plugin: str | None = None) -> bool:
        """Returns whether the server has vLLM's metrics."""
        scrape: Scrape | None = None
        launch = self._side.launch
        if endpoint.vllm_version:
            with contextlib.suppress(InputError):
                scrape = endpoint.scrape()
        found = facts.gather(endpoint, launch.command if launch else None, scrape, self._side.told)
        found.plugin = found.plugin or plugin
        for name, value in self.result.facts if self.result.runs else ():
            if value not in (None, getattr(found, name)) and name not in self._side.told:
                raise ServerFault(
                    f"{self._side.name} changed between runs: {name} was {value}, and is {getattr(found, name)}"
                )
        self.result.facts = found
        return scrape is not None

    def _run(self, endpoint: Endpoint, workload: Workload, repeat: int, scrapes: bool) -> None:
        load, salt = workload.load, secrets.token_hex(16)
        _warm_up(endpoint, workload)
        before = endpoint.scrape() if scrapes else None
        run = Run(
            load=load.name, repeat=repeat, at=datetime.datetime.now(datetime.UTC).isoformat("T", "seconds"), requests=[]
        )
        if load.kind == "fixed":
            run.requests = bench.play(endpoint, load, repeat, salt, self._side.bench_arguments)
        else:
            run.requests = client.play(endpoint, load, workload.tasks(repeat), salt)
        self.result.runs.append(run)
        try:
            run.problem = "it was interrupted"
            if all(request.error for request in run.requests):
                raise ServerFault(f"every request failed: {reasons(run.requests)}")
            after = endpoint.scrape() if before else None
            run.counts = after.since(before, f"{endpoint}/metrics") if before and after else None
            settle_warmth(run.requests, after.hits_since(before) if before and after else None)
            if again := self._repeated(endpoint, workload, repeat, salt):
                settle_warmth(again, endpoint.scrape().hits_since(after) if after else None)
            run.requests += again
            run.problem = ""
        except InputError as error:
            run.problem = str(error)
            raise ServerFault(f"{self._side.name}, {load.name}, run {repeat + 1}: {error}") from None
        finally:
            self.result.save(self._path)

    def _repeated(self, endpoint: Endpoint, workload: Workload, repeat: int, salt: str) -> list[Request]:
        """A task of one turn is never warm, so its prompt is sent again for one token."""
        load, again = workload.load, []
        if load.kind == "prompts":
            chats = (replace(task.turns[0].requests[0], output_tokens=1, exact=True) for task in workload.tasks(repeat))
            again = client.play(endpoint, load, (Task([Turn([chat])]) for chat in chats), salt)
        elif load.kind == "fixed" and (load.input_tokens or 0) >= _CACHEABLE_TOKENS:
            short = load.model_copy(update={"output_tokens": 1})
            again = bench.play(endpoint, short, repeat, salt, self._side.bench_arguments)
        return [request.model_copy(update={"warm": True, "probe": True}) for request in again]


def _warm_up(endpoint: Endpoint, workload: Workload) -> None:
    """Not counted. What fails here fails in the run too, and is counted there."""
    chat = ChatRequest([{"role": "user", "content": "Count to ten."}], _WARM_UP_TOKENS, exact=True)
    client.play(endpoint, workload.load, [Task([Turn([chat])])] * workload.load.concurrency, "warm-up")


def alternate(runners: Sequence[Runner], repeats: int) -> None:
    """A B, B A, A B, and so on, so that drift favours neither."""
    for repeat in range(repeats):
        for runner in reversed(runners) if repeat % 2 else runners:
            runner.run(repeat)
