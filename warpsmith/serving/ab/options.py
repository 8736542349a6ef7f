"""What a user may choose for a comparison, and the defaults. It imports little, since every command loads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warpsmith.errors import InputError, unknown

REPEATS, QUALITY_PROMPTS = 3, 16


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
class LoadOptions:
    """The traffic that each side gets. None keeps the preset's value."""

    preset: str | None = None
    prompts: str | Path | None = None
    trace: str | Path | None = None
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
class ServerOptions:
    """How a side's server is started and addressed."""

    serve: str | None = None
    """The `vllm serve` line of a named side."""
    model: str | None = None
    """The served name. None takes the only one listed."""
    key_env: str | None = None
    """The variable that holds its key. None sends no key."""
    timeout: float = 600
    """Seconds for one request."""
    start_timeout: float = 3600
    """Seconds for a launched server to come up."""
    host: str = "127.0.0.1"
    """Where a launched server answers."""
    bench_arguments: Sequence[str] = ()
    """For `vllm bench serve`."""
    strict_plugin: bool = False
    """Stop if the plugin's start-up check found any of its kernels at fault, even if others are active."""
