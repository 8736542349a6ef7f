"""What a user may choose for a search, and the defaults. It imports little, since every command loads it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from warpsmith.errors import InputError

DOLLARS = 5


@dataclass(frozen=True)
class ModelOptions:
    """The language model that proposes the edits, and how it is reached."""

    name: str
    base_url: str | None = None
    """Of an OpenAI-compatible endpoint. None is OpenAI itself."""
    api: Literal["chat", "responses"] | None = None
    """None takes chat with a base URL, else responses."""
    api_key_env: str | None = None
    """The variable that holds the key. None sends OPENAI_API_KEY to OpenAI, and no key to any other endpoint."""
    reasoning_effort: str | None = None
    prices: tuple[float, float, float, float] | None = None
    """USD per million input, cache read, cache write and output tokens. None looks them up in `price_file`."""
    price_file: str | Path | None = None
    timeout: float = 600
    """Seconds that a reply may go without a token."""
    outage_minutes: float | None = None
    """How long to wait for the endpoint. None takes 1/30 of the budget of minutes."""


@dataclass(frozen=True)
class Limits:
    """The budget of a run, over all the commands that resume it."""

    steps: int = 40
    """Replies of the model, or patches replayed."""
    minutes: float = 30
    tokens: int = 2_000_000
    dollars: float | None = None
    """None takes DOLLARS, and counts an unpriced model on this machine as free. math.inf waives the limit."""

    def __post_init__(self) -> None:
        for what, amount in asdict(self).items():
            if amount is not None and not amount >= 0:  # no limit of NaN is ever reached
                raise InputError(f"the budget of {what} cannot be {amount}")

    def amounts(self) -> dict[str, float]:
        return asdict(self) | {"dollars": DOLLARS if self.dollars is None else self.dollars}


@dataclass(frozen=True)
class SearchOptions:
    hints: Sequence[str] = ()
    lineages: int | None = None
    """That run side by side. None takes one for each 40 steps, up to 4."""
    attempt_steps: int = 15
    """Replies before the model's context starts afresh."""
    near_floor: float = 1.15
    """Stop at this multiple of the floor. HBM sustains about 89% of the nominal bandwidth that sets the floor."""
    examples: Sequence[str | Path] | None = None
    """Runs whose best kernels the model is shown. None takes this target's two latest runs beside this one."""
    trials: int = 6
    """Configurations in each row bucket of a tuning."""
    study_url: str | None = None
    """A database through which Optuna's studies are shared."""

    def __post_init__(self) -> None:
        if isinstance(self.hints, str):
            raise InputError("hints must be a list of texts")
        for what, least in (("lineages", 1), ("attempt_steps", 1), ("near_floor", 1), ("trials", 0)):
            if (value := getattr(self, what)) is not None and not value >= least:
                raise InputError(f"{what} must be at least {least}, not {value}")
