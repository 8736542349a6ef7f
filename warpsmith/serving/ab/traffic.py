"""The tasks of a closed-loop load: synthetic agents, a user's trace of lengths, or a user's prompts."""

import difflib
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from warpsmith.errors import InputError, unknown
from warpsmith.files import read_text
from warpsmith.schema import json_lines

MAX_TASKS, MAX_TOKENS = 100_000, 2_000_000
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
Message = dict[str, Any]
# pandas writes the whole numbers of a column with gaps as 300.0.
Whole = Annotated[int, pydantic.BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)]
Tokens = Annotated[Whole, pydantic.Field(ge=1, le=MAX_TOKENS)]
# Common enough to be one token each, after a space, in the usual vocabularies.
_WORDS = """
    file line test code class value type name list index call return error case run build read write path data key
    map set get new old first last next size count time state step check change add move open close start end the
    a of to in for with and if then else not is as from by on at all one two model input output order group field
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class ChatRequest:
    """A chat completion to ask for. `results.Request` is the record of how it went."""

    messages: list[Message]
    output_tokens: int
    exact: bool = False
    """The reply should have just that many tokens, whatever it says."""
    warm: bool = False
    logprobs: bool = False


@dataclass(frozen=True)
class Turn:
    requests: list[ChatRequest]
    """They are sent side by side, and the next turn waits for all of them."""
    pause_seconds: float = 0


@dataclass(frozen=True)
class Task:
    turns: list[Turn]
    record: dict[str, Any] = field(default_factory=dict)
    """Its line of the prompts file, for the scorer."""


class SubRequest(pydantic.BaseModel, extra="forbid", strict=True):
    input_tokens: Tokens
    output_tokens: Tokens


class TraceTurn(SubRequest):
    """`input_tokens` are the new ones. The conversation so far goes before them."""

    subrequests: list[SubRequest] = []
    pause_seconds: float = pydantic.Field(0, ge=0, le=3600)


class TraceTask(pydantic.BaseModel, extra="forbid", strict=True):
    shared_tokens: Whole = pydantic.Field(0, ge=0, le=MAX_TOKENS)
    """A system prompt that all tasks begin with."""
    turns: list[TraceTurn] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _fits(self) -> Self:
        if self.shared_tokens + sum(turn.input_tokens + turn.output_tokens for turn in self.turns) > MAX_TOKENS:
            raise ValueError(f"a task may have {MAX_TOKENS:,} tokens at most")
        return self


class Prompt(pydantic.BaseModel, extra="allow", strict=True):
    """Other keys are the scorer's."""

    prompt: str | None = None
    messages: list[Message] | None = None
    max_tokens: Tokens | None = None

    @pydantic.model_validator(mode="after")
    def _is_clear(self) -> Self:
        for key in self.model_extra or ():
            if meant := difflib.get_close_matches(key.lower(), list(type(self).model_fields), 1, 0.85):
                raise ValueError(f"unknown key {key!r}; did you mean {meant[0]!r}?")
        if bool(self.prompt) == bool(self.messages):
            raise ValueError('give either "prompt" or "messages"')
        for message in self.messages or ():
            if (role := str(message.get("role")).strip().lower()) not in _ROLES:
                raise ValueError(unknown("role", message.get("role"), _ROLES))
            message["role"] = role
        return self


def read_trace(path: Path) -> list[TraceTask]:
    return _some(path, list(json_lines(path, TraceTask)))


def read_prompts(path: Path) -> list[Prompt]:
    """JSON lines, or a .txt file with a prompt on each line."""
    if path.suffix.lower() == ".txt":
        return _some(path, [Prompt(prompt=line.strip()) for line in read_text(path).split("\n") if line.strip()])
    return _some(path, list(json_lines(path, Prompt)))


def _some(path: Path, tasks: list[Any]) -> list[Any]:
    if not 0 < len(tasks) <= MAX_TASKS:
        raise InputError(f"{path} has {len(tasks)} tasks; it needs from 1 to {MAX_TASKS:,}")
    return tasks


def coding_agents(tasks: int, turns: int, prefix: int, output: int, pause_seconds: float, seed: int) -> list[TraceTask]:
    """A quarter of the prefix is a system prompt, and the rest a task's own. Each third turn has three helpers."""
    rng = random.Random(seed)

    def about(mean: float) -> int:
        return min(MAX_TOKENS, max(2, round(mean * rng.uniform(0.5, 1.5))))

    def turn(index: int) -> TraceTurn:
        helpers = [SubRequest(input_tokens=about(prefix / 64), output_tokens=about(output / 2)) for _ in range(3)]
        return TraceTurn(
            input_tokens=about(prefix / 32) if index else prefix - prefix // 4,
            output_tokens=about(output),
            subrequests=helpers if index % 3 == 1 else [],
            pause_seconds=min(3600, pause_seconds * rng.expovariate(1)),
        )

    try:
        return [TraceTask(shared_tokens=prefix // 4, turns=[turn(i) for i in range(turns)]) for _ in range(tasks)]
    except pydantic.ValidationError:
        raise InputError(f"an agent's task may have {MAX_TOKENS:,} tokens at most") from None


def from_prompt(prompt: Prompt, output_tokens: int) -> Task:
    chat = ChatRequest(
        prompt.messages or [{"role": "user", "content": prompt.prompt}], prompt.max_tokens or output_tokens
    )
    return Task([Turn([chat])], prompt.model_dump(exclude_unset=True))


def from_trace(trace: TraceTask, index: int, seed: str) -> Task:
    """The history holds scripted replies and not the server's, so that both sides get the same prompts."""
    rng, turns = random.Random(f"{seed} {index}"), []

    def message(role: str, tokens: int, rng: random.Random = rng) -> Message:
        return {"role": role, "content": " ".join(rng.choices(_WORDS, k=tokens))}

    history = [message("system", trace.shared_tokens, random.Random(seed))] if trace.shared_tokens else []
    for number, turn in enumerate(trace.turns):
        pause = turn.pause_seconds if number + 1 < len(trace.turns) else 0
        history = [*history, message("user", turn.input_tokens)]
        turns.append(
            Turn([ChatRequest(history, turn.output_tokens, True, number > 0)], 0 if turn.subrequests else pause)
        )
        history = [*history, message("assistant", turn.output_tokens)]
        helpers = [
            ChatRequest([*history, message("user", each.input_tokens)], each.output_tokens, True, True)
            for each in turn.subrequests
        ]
        turns += [Turn(helpers, pause)] * bool(helpers)
    return Task(turns)
