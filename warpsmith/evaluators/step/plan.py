"""How a served model describes its decode step. Its `step.py` defines what `StepModule` lists."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

from warpsmith.contracts.spec import Case
from warpsmith.evaluators.timing.recipes import Recipe
from warpsmith.evaluators.timing.tape import Assumed
from warpsmith.files import digest


class Setting(NamedTuple):
    tp: int = 16
    drafts: int = 7
    requests: int = 1
    context: int = 1024
    """Tokens of each request."""

    @property
    def tokens(self) -> int:
        return self.drafts + 1

    @property
    def rows(self) -> int:
        return self.requests * self.tokens

    def __str__(self) -> str:
        requests = "one request" if self.requests == 1 else f"{self.requests} requests"
        return f"TP{self.tp}, {requests} with {self.drafts or 'no'} drafts and {self.context:,} tokens of context"


class Call(NamedTuple):
    """Of one of our targets."""

    target: str
    case: Case

    @property
    def key(self) -> str:
        """A case is known by its name and dimensions."""
        return digest(self.target, self.case.name, dict(self.case.dims))


class Shared(NamedTuple):
    """Work that is vLLM's own on both sides."""

    name: str
    assumed: Assumed
    """All of it, for where it cannot be run."""
    recipe: Recipe | None = None
    launches: int = 1


class Part(NamedTuple):
    name: str
    items: Sequence[Call | Shared]
    group: str = ""
    """The launches of a group's parts are listed together."""
    theirs: Sequence[Shared] = ()
    """What vLLM launches in place of `items`, for a part with calls of ours that the plan's `upstream` leaves out."""
    after_graph: bool = False
    """It follows the end of a CUDA graph, which no launch overlaps."""


class Plan(NamedTuple):
    parts: Sequence[Part]
    """They are played in this order."""
    order: Sequence[str]
    """The whole step, by the parts' names. One that comes several times stands for layers that are alike."""
    upstream: Recipe | None = None
    """Records upstream's launches for the parts that have calls of ours, each under its part's name."""
    drafter: Collection[str] = ()
    """The parts that are the drafter's."""
    lender: str = ""
    lent: Collection[str] = ()
    """To keep a recording small, only the part `lender` has these targets at their full size. They end each layer."""
    period: Sequence[str] = ()
    """Adjacent parts whose like a step runs again and again. They are played twice, and those that it repeats count the
    second time, when their code is where the round before has left it."""

    def rounds(self) -> list[tuple[Sequence[Part], Collection[str]]]:
        """The parts that are played one after another, and the names of those that count."""
        names, repeated = [part.name for part in self.parts], {n for n in self.period if self.order.count(n) > 1}
        if not repeated:
            return [(self.parts, names)]
        first, end = names.index(self.period[0]), names.index(self.period[-1]) + 1
        return [(self.parts[:end], {*names[:end]} - repeated), (self.parts[first:], {*names[end:]} | repeated)]

    def repeated(self) -> Iterator[tuple[Call | Shared, int]]:
        """Each item of a part, with how often a step has that part."""
        return ((item, self.order.count(part.name)) for part in self.parts for item in part.items)

    def as_upstreams(self) -> "Plan":
        return self._replace(parts=[part._replace(items=part.theirs or part.items) for part in self.parts])

    def with_calls_of(self, targets: Collection[str]) -> "Plan":
        """The parts that have a version of vLLM's all go back to it, unless all their calls are of these targets."""

        def kept(part: Part) -> Part:
            return part._replace(
                items=[each for each in part.items if isinstance(each, Shared) or each.target in targets]
            )

        needed = {each.target for part in self.parts if part.theirs for each in part.items if isinstance(each, Call)}
        return self._replace(parts=list(map(kept, (self if needed <= set(targets) else self.as_upstreams()).parts)))


class Baseline(NamedTuple):
    """Upstream's counterpart of a target's case: the launches of some `roles` in a recording, or a whole `part`."""

    recipe: Recipe
    part: str = ""
    roles: Collection[str] = ()


class StepModule(Protocol):
    def expert_counts(self, setting: Setting) -> Sequence[int]:
        """The distinct experts that a layer may touch, with the headline last; 0 for a dense model.

        Raises InputError for a setting that the model's kernels do not serve.
        """

    def plan(self, setting: Setting, experts: int, chosen: Collection[str]) -> Plan:
        """`chosen` are the targets for which the user has brought kernels."""

    def baseline(self, target: str, case: Case) -> Baseline | None:
        """For a case that no adapter serves."""
