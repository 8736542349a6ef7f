"""The loads that the presets and the user's files make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.files import digest
from warpsmith.serving.ab import traffic
from warpsmith.serving.ab.options import LoadOptions
from warpsmith.serving.ab.results import Load
from warpsmith.serving.ab.traffic import Prompt, Task, TraceTask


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


def workloads(options: LoadOptions) -> list[Workload]:
    name, preset = options.name, options.defaults
    own: Sequence[TraceTask | Prompt] = ()
    if given := options.prompts or options.trace:
        path = Path(given)
        if options.input_tokens or (options.trace and options.output_tokens):
            raise InputError(f"{path} decides that length, so --input-tokens or --output-tokens cannot go with it")
        own = traffic.read_prompts(path) if options.prompts else traffic.read_trace(path)
    input_tokens = options.input_tokens or preset.input_tokens
    output_tokens = options.output_tokens or preset.output_tokens
    made = []
    for users in options.concurrency or preset.concurrency:
        count = options.tasks or max(len(own), users * preset.waves)
        if count < users:
            raise InputError(f"{count} tasks cannot keep {users} users busy; raise --tasks")
        lines: Sequence[TraceTask | Prompt] = list(islice(cycle(own), count))
        if name == "agent":
            sizes = options.turns, input_tokens, output_tokens, options.pause_seconds
            lines = traffic.coding_agents(count, *sizes, options.seed)
        load = Load(
            name=f"{name}-{users}",
            kind=name if lines else "fixed",  # type: ignore[arg-type]
            concurrency=users,
            tasks=count,
            input_tokens=input_tokens or None,
            output_tokens=None if options.trace else output_tokens,
            temperature=options.temperature,
            seed=options.seed,
            content=digest([line.model_dump() for line in lines])[:16] if lines else "",
        )
        made.append(Workload(load, lines))
    return made
