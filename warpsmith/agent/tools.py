"""The model's tools. Each is a class: its docstring and fields are what the model is told."""

import json
import re
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from warpsmith.agent import dsl_search
from warpsmith.agent.budget import Budget
from warpsmith.agent.controller import RunController
from warpsmith.bundle.assembler import disassemble
from warpsmith.bundle.compiler import MAX_SOURCE_BYTES, plain
from warpsmith.errors import CandidateError, ToolFault, unknown
from warpsmith.evaluators import feedback
from warpsmith.evaluators.verdict import CaseResult
from warpsmith.runs.entries import Entry
from warpsmith.targets.candidate import KERNEL, Candidate

File = Literal["kernel.py", "space.toml"]
SASS_LINES = 150


class Refused(Exception):
    """The call makes no sense; the message goes back to the model."""


@dataclass
class WorkingCopy:
    """The files that the model is editing, and the candidate that they began as."""

    controller: RunController
    budget: Budget
    author: str
    base: Entry
    candidate: Candidate
    attempt: str | None = None
    shape: str | None = None
    """The one case that it is working on."""
    finished: bool = False

    def text(self, file: File) -> str:
        return self.candidate.kernel if file == KERNEL else self.candidate.space

    def put(self, file: File, text: str) -> None:
        if len(data := text.encode(errors="replace")) > MAX_SOURCE_BYTES:
            raise Refused(f"{file} would be larger than {MAX_SOURCE_BYTES >> 10} KB")
        self.candidate = (
            replace(self.candidate, kernel=data.decode())
            if file == KERNEL
            else replace(self.candidate, space=data.decode())
        )

    def check_out(self, entry: Entry) -> None:
        self.base, self.candidate = entry, self.controller.run.candidate(entry)

    def submit(self, reason: str, *, full: bool = False) -> Entry:
        reason = plain(reason).strip()[:2000] or "No reason given"
        self.base = self.controller.submit(
            self.candidate, self.base, self.author, reason, full=full, attempt=self.attempt
        )
        return self.base

    def keep_edits(self) -> None:
        if not self.controller.run.find(self.candidate):
            self.submit("Edits that the model had not yet evaluated")

    def passing(self) -> Entry:
        entry = self.controller.run.find(self.candidate)
        if not entry or entry.outcome != "pass":
            raise Refused("the working copy has not passed; call evaluate first")
        return entry

    def timed_case(self, name: str | None) -> CaseResult:
        """By default, the shape that it is working on, or the one that is furthest above its floor."""
        verdict, name = self.passing().verdict, name or self.shape
        timed = {case.case: case for case in (verdict.cases if verdict else ()) if case.timing}
        if name and name not in timed:
            raise Refused(f"{unknown('timed case', name, timed)} (evaluate with full=true for the larger ones)")
        return (
            timed[name]
            if name
            else max(timed.values(), key=lambda c: c.timing.us - c.timing.floor_us if c.timing else 0)
        )

    def standing(self, entry: Entry) -> str:
        run = self.controller.run
        verdict = entry.comparable("full") or entry.comparable("quick") or entry.verdict
        assert verdict
        lines = [f"{entry.id}: {feedback.describe(self.controller.for_the_model(verdict))}"]
        lines += [feedback.OUTDATED] * run.outdated(entry) + [
            "Since then it has failed on the GPU."
        ] * entry.failed_on_gpu
        if entry is run.best:
            lines.append(f"{entry.id} is the best so far.")
        elif entry.comparable(verdict.tier) and run.best and (best := run.best.comparable(verdict.tier)):
            lines.append(
                f"The best, {run.best.id}, takes {best.us:.2f} us: this is {best.us / verdict.us:.3f}x as fast."
            )
        return "\n".join(lines)


class Tool(BaseModel, extra="forbid"):
    @abstractmethod
    def run(self, working: WorkingCopy) -> str: ...


class Read(Tool):
    """Show a file of the working copy, with line numbers."""

    file: File = "kernel.py"

    def run(self, working: WorkingCopy) -> str:
        return numbered(working.text(self.file))


class Edit(Tool):
    """Replace text that occurs exactly once in a file of the working copy. Leave the line numbers out."""

    file: File = "kernel.py"
    old: str = Field(min_length=1)
    new: str

    def run(self, working: WorkingCopy) -> str:
        text = working.text(self.file)
        if (count := text.count(self.old)) != 1:
            raise Refused(
                f"`old` occurs {count} times in {self.file}; it must occur once. Read the file, or give more of it."
            )
        working.put(self.file, text.replace(self.old, self.new))
        return f"Edited {self.file} at line {text.count(chr(10), 0, text.index(self.old)) + 1}."


class Write(Tool):
    """Replace a whole file of the working copy. Prefer edit: a person reviews each patch."""

    file: File = "kernel.py"
    content: str

    def run(self, working: WorkingCopy) -> str:
        working.put(self.file, self.content)
        return f"Wrote {self.file}."


class Evaluate(Tool):
    """Commit the working copy as a candidate, then compile, check and time it."""

    reason: str = Field(description="What you changed and why, in a sentence, for the reviewer.")
    full: bool = Field(False, description="All shapes and hidden cases. Slower, and needed to become the best.")

    def run(self, working: WorkingCopy) -> str:
        return working.standing(working.submit(self.reason, full=self.full))


class Tune(Tool):
    """Search space.toml for the best parameters of the evaluated working copy, then evaluate the result in full."""

    trials: int = Field(6, ge=1, le=32, description="Configurations for each bucket of row counts.")

    def run(self, working: WorkingCopy) -> str:
        entry, tuning = working.controller.tune(working.passing(), self.trials, working.budget.deadline)
        working.check_out(entry)
        rows = [
            f"rows {bucket.bucket}: {feedback.format_config(bucket.best.config) if bucket.best else 'nothing passes'}; "
            f"{sum(trial.us is None for trial in bucket.trials)} of {len(bucket.trials)} infeasible"
            for bucket in tuning.buckets
        ]
        return "\n".join([*rows, working.standing(entry)])


class Profile(Tool):
    """Show where the time of one timed case goes, line by line, with its registers and wasteful accesses."""

    case: str | None = None

    def run(self, working: WorkingCopy) -> str:
        return feedback.describe_profile(working.timed_case(self.case), working.candidate.kernel)


class Sass(Tool):
    """Show the machine code of one timed case: the instruction mix, and the code of some lines of kernel.py."""

    case: str | None = None
    first_line: int = 0
    last_line: int = 1_000_000

    def run(self, working: WorkingCopy) -> str:
        evaluator, name = working.controller.evaluator, working.timed_case(self.case).case
        case = next(case for case in evaluator.contract.cases if case.name == name)
        listing = disassemble(evaluator.bundle(working.candidate, case).cubin)
        mix = Counter(
            re.sub(r"^@\S+\s+", "", text).split()[0].split(".")[0] for _, text in listing if not text.endswith(":")
        )
        rows = [f"{line:4} {text}" for line, text in listing if self.first_line <= line <= self.last_line]
        more = [f"and {len(rows) - SASS_LINES} more; narrow the lines"] * (len(rows) > SASS_LINES)
        summary = f"{name}: {mix.total()} instructions: {', '.join(f'{n} {op}' for op, n in mix.most_common(14))}"
        return "\n".join([summary, *rows[:SASS_LINES], *more])


class SearchDsl(Tool):
    """Search the installed CuTe DSL for functions and classes, by name or keywords, or show a library module."""

    query: str

    def run(self, working: WorkingCopy) -> str:
        return working.controller.run.library.device.get(self.query.strip()) or dsl_search.search(self.query)


class Checkout(Tool):
    """Set the working copy to an earlier candidate, such as c0, or to `best`."""

    candidate: str

    def run(self, working: WorkingCopy) -> str:
        run = working.controller.run
        if not (entry := run.best if self.candidate == "best" else run.entries.get(self.candidate)):
            raise Refused(unknown("candidate", self.candidate, ["best", *(each.id for each in run.listed()[-20:])]))
        working.check_out(entry)
        return f"The working copy is {entry.id}."


class Finish(Tool):
    """End this attempt. Its fastest candidate is judged, and the next attempt starts from a fresh context."""

    def run(self, working: WorkingCopy) -> str:
        working.finished = True
        return "Finished."


TOOLS = {re.sub(r"\B([A-Z])", r"_\1", tool.__name__).lower(): tool for tool in Tool.__subclasses__()}


def schemas() -> list[dict[str, Any]]:
    return [
        {"name": name, "description": tool.__doc__, "parameters": tool.model_json_schema()}
        for name, tool in TOOLS.items()
    ]


def call_tool(working: WorkingCopy, name: str, arguments: str) -> str:
    """Whatever the model sent, it gets an answer that says what to do next."""
    try:
        if name not in TOOLS:
            raise Refused(unknown("tool", name, TOOLS))
        try:
            tool = TOOLS[name].model_validate(json.loads(arguments or "{}"))
        except ValidationError as error:
            raise Refused("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())) from None
        except (ValueError, RecursionError) as error:
            raise Refused(f"the arguments are not valid JSON ({error})") from None
        return tool.run(working)
    except (Refused, CandidateError) as error:
        return f"error: {error}"
    except ToolFault as error:
        return f"error: {error}\nThis is a fault of the evaluator or the machine, not of the kernel. You may try again."


def numbered(text: str) -> str:
    return "\n".join(f"{number:4} {line}" for number, line in enumerate(text.split("\n"), 1))
