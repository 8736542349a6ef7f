"""The model's tools. Each is a class: its docstring and fields are what the model is told."""

import json
import math
import re
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from warpsmith.agent import comparison, dsl_search, library_copy, memory
from warpsmith.agent.shelf import Shelf
from warpsmith.agent.working_copy import File, Refused, WorkingCopy
from warpsmith.errors import CandidateError, ToolFault, unknown
from warpsmith.evaluators import feedback, inspection
from warpsmith.search_spaces.tuner import Trial
from warpsmith.targets.candidate import KERNEL
from warpsmith.targets.space import Value

CODE_LINES = 250
Parameters = Annotated[dict[str, Value], Field(description="Values of space.toml's parameters, for this call alone.")]


class Tool(BaseModel, extra="forbid"):
    @abstractmethod
    def run(self, working: WorkingCopy) -> str: ...


class Read(Tool):
    """Show a file with line numbers: of the working copy, an earlier candidate (c3/kernel.py), the device library, a
    built-in kernel, or the DSL's source (cutlass/...). A folder, or "/", is listed."""

    file: str = KERNEL
    first_line: int = Field(1, ge=1)
    last_line: int = 1_000_000

    def run(self, working: WorkingCopy) -> str:
        return Shelf(working).read(self.file, self.first_line, self.last_line)


class Grep(Tool):
    """Find the lines that hold a text, in any letter case, in the files that `read` can show."""

    text: str = Field(min_length=2, max_length=200)
    under: str = Field("", description="Only files whose path begins so, such as warpsmith/ or cutlass/cute/arch.")

    def run(self, working: WorkingCopy) -> str:
        return Shelf(working).grep(self.text, self.under)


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
        line = text.count("\n", 0, text.index(self.old)) + 1
        return f"Edited {self.file} at line {line}.{working.complaint(self.file)}"


class Write(Tool):
    """Replace a whole file of the working copy. Prefer edit: a person reviews each patch."""

    file: File = "kernel.py"
    content: str

    def run(self, working: WorkingCopy) -> str:
        working.put(self.file, self.content)
        return f"Wrote {self.file}." + working.complaint(self.file)


class CopyFunction(Tool):
    """Copy a function or class of the library into kernel.py, with its imports, so that you can edit it there."""

    name: str = Field(description="Such as warpsmith.kernels.gemm.multiply, or only `multiply` if that is unique.")

    def run(self, working: WorkingCopy) -> str:
        kernel, said = library_copy.copied(working.candidate.kernel, self.name, Shelf(working).modules)
        working.put("kernel.py", kernel)
        return said


class Experiment(Tool):
    """Check, time and profile the working copy on one case. It is quicker than evaluate, and commits nothing."""

    case: str | None = None
    parameters: Parameters = {}

    def run(self, working: WorkingCopy) -> str:
        controller, case = working.controller, working.listed_case(self.case)
        evaluator, candidate = controller.evaluator, working.configured(case, self.parameters)
        verdict = controller.for_the_model(controller.experiment(candidate, case))
        [result] = verdict.cases
        memory.record_experiment(controller, working.base, verdict)
        if verdict.failure:
            return f"{result.outcome} at the {result.gate} gate {feedback.describe_failure(verdict.failure)}"
        passed = f"pass; largest error: {result.worst_error or 0:.0%} of its bound"
        if not result.timing:
            return passed
        beside = comparison.remarks(controller.run, working.base, verdict).get(case.name, "")
        profile = [feedback.describe_profile(result, candidate.kernel)] if result.profile else []
        return "\n".join(
            [
                passed,
                f"{feedback.format_time(result.timing)} us {evaluator.source}{beside}",
                *profile,
                *feedback.notes(verdict),
            ]
        )


class Evaluate(Tool):
    """Commit the working copy as a candidate, then compile, check and time it."""

    reason: str = Field(description="What you changed and why, in a sentence, for the reviewer.")
    full: bool = Field(False, description="All shapes and hidden cases. Slower, and needed to become the best.")

    def run(self, working: WorkingCopy) -> str:
        return working.standing(working.submit(self.reason, full=self.full))


class Tune(Tool):
    """Search space.toml for the best parameters of the evaluated working copy, then evaluate the result in full.
    The winners are kept beside space.toml, by bucket of rows, and later edits inherit them."""

    trials: int = Field(6, ge=1, le=32, description="Configurations for each bucket of row counts.")

    def run(self, working: WorkingCopy) -> str:
        entry, tuning = working.controller.tune(working.passing(), self.trials, working.budget.deadline)
        working.check_out(entry)
        rows = [
            f"rows {bucket.bucket}: {feedback.format_config(bucket.best.config) if bucket.best else 'nothing passes'}; "
            f"{sum(trial.us is None for trial in bucket.trials)} of {len(bucket.trials)} infeasible"
            + "".join(
                f"\n  {_trial(trial)}" for trial in sorted(bucket.trials, key=lambda each: each.us or math.inf)[:8]
            )
            for bucket in tuning.buckets
        ]
        return "\n".join([*rows, working.standing(entry)])


class Profile(Tool):
    """Show where the time of one timed case goes, line by line, with its registers and wasteful accesses."""

    case: str | None = None

    def run(self, working: WorkingCopy) -> str:
        return feedback.describe_profile(working.timed_case(self.case), working.candidate.kernel)


class Sass(Tool):
    """Show the compiled code of one case: its registers and occupancy, its instruction mix, and some lines' code."""

    case: str | None = None
    first_line: int = Field(0, description="Of kernel.py.")
    last_line: int = 1_000_000
    language: Literal["sass", "ptx"] = "sass"
    skip: int = Field(0, ge=0, description="Instructions to leave out at the start, to read on in a long listing.")
    parameters: Parameters = {}

    def run(self, working: WorkingCopy) -> str:
        evaluator, case = working.controller.evaluator, working.listed_case(self.case)
        bundle = evaluator.bundle(candidate := working.configured(case, self.parameters), case)
        title = case.name + feedback.format_config(evaluator.config(candidate, case), " with ")
        listing = inspection.listing(bundle, self.language)
        rows = [f"{line:4} {text}" for line, text in listing if self.first_line <= line <= self.last_line][self.skip :]
        more = [f"and {len(rows) - CODE_LINES} more; skip {self.skip + CODE_LINES}"] * (len(rows) > CODE_LINES)
        launches = map(str, inspection.launches(evaluator.gpu, bundle, case))
        return "\n".join([f"{title}: {inspection.mix(listing)}", *launches, *rows[:CODE_LINES], *more])


class SearchDsl(Tool):
    """Search the installed CuTe DSL for functions and classes, by name or keywords, or show a library module."""

    query: str

    def run(self, working: WorkingCopy) -> str:
        return working.controller.run.library.device.get(self.query.strip()) or dsl_search.search(self.query)


class Note(Tool):
    """Keep what you have learned for all later attempts, which start from a fresh context."""

    text: str = Field(min_length=1, max_length=memory.NOTE_CHARACTERS)

    def run(self, working: WorkingCopy) -> str:
        memory.add_note(working.controller.run, self.text, working.author)
        return "Noted."


class History(Tool):
    """Show the run's notes, and what was tried with how it ended. For one candidate, show its whole verdict."""

    candidate: str | None = None

    def run(self, working: WorkingCopy) -> str:
        run = working.controller.run
        if not self.candidate:
            return memory.history(working.controller)
        if not (entry := run.entries.get(self.candidate)) or not entry.verdict:
            raise Refused(unknown("judged candidate", self.candidate, [each.id for each in run.listed()[-20:]]))
        return f"{entry.reason}\n{working.standing(entry)}"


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


def _trial(trial: Trial) -> str:
    """Of a failure only the gate: its message may show captured values."""
    return f"{feedback.format_config(trial.config)}: " + (
        f"{trial.us:.2f} us" if trial.us else f"fails the {trial.problem.partition(':')[0]}"
    )


def schemas() -> list[dict[str, Any]]:
    return [
        {"name": name, "description": " ".join(str(tool.__doc__).split()), "parameters": tool.model_json_schema()}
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
