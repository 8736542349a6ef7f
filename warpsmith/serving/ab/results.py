"""What is stored of one side of a comparison: its deployment, its loads, and every request of every run."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic

from warpsmith.files import write_atomically
from warpsmith.serving.ab.scrape import DraftCounts

FORMAT_VERSION = 2
ROLES = ("baseline", "candidate")


class Load(pydantic.BaseModel, frozen=True):
    name: str
    kind: Literal["fixed", "agent", "trace", "prompts"]
    concurrency: int
    tasks: int
    input_tokens: int | None = None
    output_tokens: int | None = None
    temperature: float | None = 0
    """None leaves it to the server."""
    seed: int = 0
    content: str = ""
    """A hash of the tasks."""


class Request(pydantic.BaseModel):
    """Times are in seconds, and `start` counts from the run's."""

    task: int
    start: float = 0
    first_token: float = 0
    latency: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    warm: bool | None = False
    """Most of its prompt came from the server's cache. None if it counts as neither warm nor cold."""
    cached_tokens: int | None = None
    probe: bool = False
    """It was sent again only for its warm time to the first token."""
    error: str = ""
    text: str | None = None
    reasoning: str = ""
    logprobs: list[tuple[str, dict[str, float]]] = []
    """Each token, with the likeliest ones at its position."""
    passed: bool | None = None

    @property
    def whole_text(self) -> str:
        return self.reasoning + (self.text or "")

    @property
    def decode_seconds(self) -> float:
        return self.latency - self.first_token


def reasons(requests: Sequence[Request]) -> str:
    found = Counter(request.error for request in requests if request.error)
    return "; ".join(f"{count} x {reason}" for reason, count in found.most_common(3))


class Run(pydantic.BaseModel):
    load: str
    repeat: int
    at: str
    requests: list[Request]
    counts: DraftCounts | None = None
    problem: str = ""
    """Why it did not finish. Its requests still count as sent or failed, but its times do not."""


class Answers(pydantic.BaseModel):
    """To the probes of quality under one load. They are asked twice."""

    load: str
    content: str
    """A hash of the questions."""
    synthetic: bool
    decoded: list[list[Request]] = pydantic.Field(min_length=2, max_length=2)
    forced: list[list[tuple[str, float]]] = pydantic.Field(min_length=2, max_length=2)


class Facts(pydantic.BaseModel, extra="forbid"):
    """What a replay needs. None is what neither the server nor the user told."""

    vllm: str | None = None
    model: str | None = None
    weights: str | None = None
    gpu: str | None = None
    gpus: pydantic.PositiveInt | None = None
    precision: str | None = None
    kv_cache: str | None = None
    context: pydantic.PositiveInt | None = None
    drafts: pydantic.NonNegativeInt | None = None
    acceptance: Literal["real", "synthetic"] | None = None
    plugin: str | None = None
    """Our export, and what of it was active, by the server's log."""
    settings: dict[str, Any] = {}


class Result(pydantic.BaseModel):
    format: int = FORMAT_VERSION
    name: str
    origin: str
    """Its address or its launch command, without secrets."""
    facts: Facts = Facts()
    loads: list[Load]
    runs: list[Run] = []
    answers: list[Answers] = []
    held_seconds: float = 0
    """For a server that we launch, its start and stop too."""

    @property
    def gpu_hours(self) -> float | None:
        return self.facts.gpus and self.facts.gpus * self.held_seconds / 3600

    def runs_of(self, load: Load) -> list[Run]:
        return [run for run in self.runs if run.load == load.name]

    def answers_to(self, load: Load) -> Answers | None:
        return next((each for each in self.answers if each.load == load.name), None)

    def finished(self, load: Load) -> list[Run]:
        return [run for run in self.runs_of(load) if not run.problem]

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_copy(update={"format": FORMAT_VERSION}).model_dump_json())
