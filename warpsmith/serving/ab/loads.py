"""The presets, and the loads that they and the user's files make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from warpsmith.errors import InputError, unknown
from warpsmith.files import digest
from warpsmith.serving.ab import traffic
from warpsmith.serving.ab.results import Load
from warpsmith.serving.ab.traffic import Prompt, Task, TraceTask


@dataclass(frozen=True)
class Preset:
    concurrency: tuple[int, ...]
    input_tokens: int
    output_tokens: int
    waves: int
    """Tasks of a run, for each user."""
    drafts: int | None = None
    acceptance_length: float | None = None


PRESETS = {
    "headline": Preset((1,), 1, 1000, 4, drafts=7, acceptance_length=6),
    "batch": Preset((16, 32, 64), 1, 1000, 2, drafts=0),
    "agent": Preset((1, 8), 32768, 400, 2),
}
_OWN_FILE = Preset((1,), 0, 512, 1)


@dataclass(frozen=True)
class Wishes:
    """What the user said of the load. None keeps the preset's value."""

    preset: str | None = None
    prompts: Path | None = None
    trace: Path | None = None
    concurrency: Sequence[int] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None
    tasks: int | None = None
    turns: int = 8
    pause_seconds: float = 2
    temperature: float | None = 0
    seed: int = 0

    @property
    def name(self) -> str:
        given = [name for name in ("preset", "prompts", "trace") if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"--{given[0]} and --{given[1]} each make the load; give one")
        if self.preset is not None and self.preset.lower() not in PRESETS:
            raise InputError(unknown("preset", self.preset, PRESETS))
        return self.preset.lower() if self.preset else given[0] if given else "headline"

    @property
    def defaults(self) -> Preset:
        return PRESETS.get(self.name, _OWN_FILE)


@dataclass(frozen=True)
class Workload:
    load: Load
    lines: Sequence[TraceTask | Prompt] = ()

    def tasks(self, repeat: int) -> Iterator[Task]:
        """Synthetic words change with the repeat, so that a cold prompt is cold on any server."""
        for index, line in enumerate(self.lines):
            if isinstance(line, Prompt):
                yield traffic.from_prompt(line, self.load.output_tokens or 1)
            else:
                yield traffic.from_trace(line, index, f"{self.load.seed} {self.load.name} {repeat}")


def workloads(wishes: Wishes) -> list[Workload]:
    name, preset = wishes.name, wishes.defaults
    own: Sequence[TraceTask | Prompt] = ()
    if path := wishes.prompts or wishes.trace:
        if wishes.input_tokens or (wishes.trace and wishes.output_tokens):
            raise InputError(f"{path} decides that length, so --input-tokens or --output-tokens cannot go with it")
        own = traffic.read_prompts(path) if wishes.prompts else traffic.read_trace(path)
    input_tokens = wishes.input_tokens or preset.input_tokens
    output_tokens = wishes.output_tokens or preset.output_tokens
    made = []
    for users in wishes.concurrency or preset.concurrency:
        count = wishes.tasks or max(len(own), users * preset.waves)
        if count < users:
            raise InputError(f"{count} tasks cannot keep {users} users busy; raise --tasks")
        lines: Sequence[TraceTask | Prompt] = list(islice(cycle(own), count))
        if name == "agent":
            sizes = wishes.turns, input_tokens, output_tokens, wishes.pause_seconds
            lines = traffic.coding_agents(count, *sizes, wishes.seed)
        load = Load(
            name=f"{name}-{users}", kind=name if lines else "fixed", concurrency=users, tasks=count,  # type: ignore[arg-type]
            input_tokens=input_tokens or None, output_tokens=None if wishes.trace else output_tokens,
            temperature=wishes.temperature, seed=wishes.seed,
            content=digest([line.model_dump() for line in lines])[:16] if lines else "",
        )  # fmt: skip
        made.append(Workload(load, lines))
    return made
