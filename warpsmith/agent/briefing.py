"""What an attempt is told. The first two parts are the same for a whole run, so that a provider can cache them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from warpsmith.agent import memory
from warpsmith.agent.library_outline import outline
from warpsmith.agent.shelf import numbered
from warpsmith.agent.working_copy import Refused, WorkingCopy
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.layouts import layouts
from warpsmith.contracts.spec import Buffer, Case
from warpsmith.errors import InputError
from warpsmith.evaluators import feedback
from warpsmith.files import read_text
from warpsmith.hardware import resident_clusters
from warpsmith.runs import hints
from warpsmith.runs.progress import own_gain
from warpsmith.runs.store import HEADER, Header, Run
from warpsmith.targets.skeleton import is_skeleton

HINTS, EXAMPLES, EXAMPLE_BYTES = 5, 2, 32 << 10
CONTRACT_CHARACTERS = 16_000
_PROMPTS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "prompts"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


@dataclass(frozen=True)
class Example:
    target: str
    result: str
    kernel: str


def examples(run: Run, named: Sequence[Path] | None) -> list[Example]:
    """The best kernels of the `named` runs or, with None, of this target's latest runs beside this one."""
    found: dict[str, Example] = {}

    def take(folder: Path) -> None:
        with Run(folder, writable=False) as other:
            if not other.best:
                raise InputError(f"the run in {folder} has no kernel that passed")
            if len(kernel := other.candidate(other.best).kernel) > EXAMPLE_BYTES:
                raise InputError(
                    f"the best kernel of {folder} is over {EXAMPLE_BYTES >> 10} KB, too long for an example"
                )
            if kernel != run.candidate(run.start).kernel:
                found[kernel] = Example(other.header.target, _result_of(other), kernel)

    for folder in named or ():
        take(folder)
    beside = []
    for file in run.folder.resolve().parent.glob(f"*/{HEADER}") if named is None else ():
        with contextlib.suppress(ValueError, OSError):
            header = Header.model_validate_json(read_text(file))
            beside += [(header.id, file.parent)] * (header.target == run.header.target and header.id < run.header.id)
    for _, folder in sorted(beside, reverse=True)[: 4 * EXAMPLES]:
        with contextlib.suppress(InputError, OSError):
            if len(found) < EXAMPLES:
                take(folder)
    return list(found.values())


def _result_of(run: Run) -> str:
    """As a ratio, since that run's times may come from another timing model than this one's."""
    gain = own_gain(run)
    return f"It passed in full on {run.header.gpu}" + (f", {gain.speedup:.2f}x as fast as its start." if gain else ".")


def briefing(working: WorkingCopy, shown: Sequence[Example], replies: int | None) -> list[str]:
    """The system prompt, the task, and where this attempt stands."""
    run, evaluator = working.controller.run, working.controller.evaluator
    try:
        profile = feedback.describe_profile(working.timed_case(None), working.candidate.kernel)
    except Refused:
        profile = ""
    values = {
        "gpu": evaluator.gpu,
        "clusters": ", ".join(
            f"{resident_clusters(evaluator.gpu, size, 1)} of {size} blocks fit" for size in (4, 8, 16)
        ),
        "source": evaluator.source,
        "library": outline(run.library.device, run.candidate(run.start).kernel),
        "examples": shown,
        "target": evaluator.target.name,
        "contract": evaluator.contract.description,
        "replies": replies,
        "domain": _domain(evaluator.contract),
        "kernel": numbered(working.candidate.kernel),
        "space": working.candidate.space,
        "base": working.base.id,
        "shape": working.shape,
        "standing": working.standing(working.base)
        if working.base.verdict and not is_skeleton(working.candidate.kernel)
        else "",
        "first": not run.best,
        "from_nothing": is_skeleton(run.candidate(run.start).kernel),
        "cases": [_case(case) for case in evaluator.contract.cases],
        "buffers": _buffers(evaluator.contract),
        "operator": evaluator.contract.operator and evaluator.contract.source[:CONTRACT_CHARACTERS],
        "profile": profile,
        "tried": memory.lessons(working.controller, working.base),
        "notes": memory.notes(run),
        "hints": hints.read(run.folder)[-HINTS:],
    }
    return [_PROMPTS.get_template(f"{name}.md").render(values) for name in ("system", "task", "attempt")]


def _case(case: Case) -> str:
    values = " ".join(f"{name}={value}" for name, value in {**case.dims, **case.scalars}.items())
    return f"{case.name} ({'quick' if case.quick else 'full'} tier{', timed' * case.timed}): {values}"


def _buffers(contract: Contract) -> list[str]:
    """Of the first case, as a launcher gets them."""
    case = contract.cases[0]
    known = layouts(contract, case)

    def described(buffer: Buffer) -> str:
        shape = known[buffer.name][0] if buffer.name in known else ()
        sizes = f"({', '.join(map(str, shape))})" if buffer.name in known else "(only as a pointer)"
        return f"{buffer.name}: {buffer.role}, {str(buffer.dtype).removeprefix('torch.')} {sizes}"

    return [described(each) for each in contract.buffers(case)]


def _domain(contract: Contract) -> list[str]:
    """Of the first case, in words. What is undefined is for the contract's docstring to say."""
    case = contract.cases[0]
    domain, buffers = contract.domain(case), contract.buffers(case)
    ranges = {name: within for name, within in domain.ranges.items() if within.shape is None}
    names = {
        "padding rows may hold anything in": domain.padded,
        "settled, and readable before the PDL wait": [each.name for each in buffers if each.role != each.kind],
    }
    return [
        *(f"{name}: {within}" + f", in case {case.name}" * (not contract.operator) for name, within in ranges.items()),
        *(f"{', '.join(pool.buffers)}: up to {pool.slots} slots" for pool in domain.pools),
        *(f"{what}: {', '.join(which)}" for what, which in names.items() if which),
    ]
