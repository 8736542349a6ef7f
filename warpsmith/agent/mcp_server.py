"""The model's tools over MCP, so that another agent can do the editing under the same gates, ledger and review."""

import asyncio
import contextlib
import itertools
import json
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import pydantic

from warpsmith import __version__
from warpsmith.agent import briefing, loop
from warpsmith.agent.budget import Budget
from warpsmith.agent.controller import RunController
from warpsmith.agent.first_kernel import furthest, needs_first_kernel
from warpsmith.agent.observer import Observer
from warpsmith.agent.options import Limits
from warpsmith.agent.tools import call_tool, schemas
from warpsmith.agent.working_copy import WorkingCopy
from warpsmith.bundle.compiler import plain
from warpsmith.errors import GateFailure, InputError, ToolFault, unknown
from warpsmith.evaluators import feedback
from warpsmith.runs import hints
from warpsmith.search_spaces.tuner import Trial
from warpsmith.targets.target import Target, built_in_targets

try:
    import anyio
    from mcp import types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
except ImportError:
    raise InputError("this command needs the MCP library: pip install 'mcp>=2'") from None

Opener = Callable[[Target, Observer], contextlib.AbstractContextManager[RunController]]
_INSTRUCTIONS = (
    "Optimize a CuTe DSL GPU kernel. Call `start` first: it gives the rules, the contract and the kernel. "
    "Edit only through these tools. Each evaluation is checked for races and numerics, and kept for a person to review."
)
_FINISH = (
    "End the work. The fastest candidate is tuned and evaluated in full, unless it has been. That can take minutes."
)


class Start(pydantic.BaseModel, extra="forbid"):
    """Open the run, and show the rules, the contract, the working copy, its profile and what was tried."""

    target: str | None = pydantic.Field(None, description="Only if the server was started without one.")


class _Progress(Observer):
    """Tells the client whose call is under way what is going on. The terminal hears the rest."""

    def __init__(self, terminal: Observer) -> None:
        self.report: Callable[[float, str], object] = lambda *_: None
        self._steps, self._doing = itertools.count(1), ""
        self.say, self.judged, self.tuned = terminal.say, terminal.judged, terminal.tuned  # type: ignore[method-assign]

    def status(self, text: str) -> None:
        self._doing = text
        self.report(next(self._steps), text)

    def progress(self, done: int, total: int) -> None:
        self.report(next(self._steps), f"{self._doing}: {done} of {total} cases")

    def tried(self, trial: Trial) -> None:
        self.report(next(self._steps), f"{self._doing}: rows {trial.bucket}, {feedback.format_config(trial.config)}")


class Service:
    """One run, and one call at a time."""

    def __init__(self, target: Target | None, opener: Opener, terminal: Observer, stack: contextlib.ExitStack) -> None:
        self._progress = _Progress(terminal)
        self._target, self._opener, self._stack = target, opener, stack
        self._controller: RunController | None = None
        self._working: WorkingCopy | None = None
        self._hints, self._turn = 0, threading.Lock()

    def call(self, name: str, arguments: dict[str, Any], client: str, report: Callable[[float, str], object]) -> str:
        with self._turn:
            self._progress.report = report
            self._progress.status(name)
            try:
                wanted = Start.model_validate(arguments).target if name == "start" else None
                working = self._open(wanted, client)
                if name == "start":
                    self._hints = len(hints.read(working.controller.run.folder))
                    return "\n\n".join(
                        briefing.briefing(working, briefing.examples(working.controller.run, None), None)
                    )
                text = call_tool(working, name, json.dumps(arguments))
                text = self._finish(working) if working.finished else text
                news = hints.read(working.controller.run.folder)[self._hints :]
            except (GateFailure, InputError, ToolFault, OSError, pydantic.ValidationError) as error:
                return f"error: {error}"
            self._hints += len(news)
            return "\n\n".join([text, *(f"A hint from the user: {each}" for each in news)])

    def leave(self) -> None:
        """The client may kill us in a moment, so its last edits are committed and not evaluated."""
        if working := self._working:
            working.controller.run.add(
                working.candidate, working.base, working.author, "Edits that the agent had not yet evaluated"
            )
            working.budget.spend()

    def _open(self, wanted: str | None, client: str) -> WorkingCopy:
        # Never a folder: its contract.py would run outside the sandbox on the client's word.
        known = {each.name: each for each in ([self._target] if self._target else built_in_targets())}
        if wanted is not None and wanted.lower() not in map(str.lower, known):
            raise InputError(unknown("target", wanted, known))
        if not (target := self._target or known.get((wanted or "").lower())):
            raise InputError(f"call start with a target: {', '.join(known)}")
        self._target = target
        controller = self._controller = self._controller or self._stack.enter_context(
            self._opener(target, self._progress)
        )
        controller.evaluator.on_progress = self._progress.progress
        if not self._working:
            run = controller.run
            if not run.entries:
                loop.add_start(run, target.candidate())
            if not loop.catch_up(controller) and not needs_first_kernel(run):
                assert run.start.verdict
                said = feedback.describe(controller.for_the_model(run.start.verdict))
                raise InputError(f"the start does not pass the gates: {said}")
            head = run.best or furthest(run)
            unlimited = Budget(run, Limits(minutes=math.inf))
            self._working = WorkingCopy(
                controller, unlimited, f"{plain(client)[:80]} over MCP", head, run.candidate(head)
            )
        return self._working

    def _finish(self, working: WorkingCopy) -> str:
        working.finished = False
        working.keep_edits()
        if not (run := working.controller.run).passed():
            raise GateFailure("no candidate has passed yet")
        working.controller.settle(math.inf)
        return f"{working.standing(run.require_best())}\nA person can now run: warpsmith review {run.folder}"


def serve(target: Target | None, opener: Opener, terminal: Observer) -> None:
    """On standard input and output, until the client leaves."""
    start = {"name": "start", "description": Start.__doc__, "parameters": Start.model_json_schema()}
    tools = [
        types.Tool(
            name=each["name"],
            input_schema=each["parameters"],
            description=_FINISH if each["name"] == "finish" else each["description"],
        )
        for each in (start, *schemas())
    ]

    async def list_tools(*_: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call(context: Any, request: types.CallToolRequestParams) -> types.CallToolResult:
        client = getattr(getattr(context.session.client_params, "client_info", None), "name", "an agent")
        event_loop = asyncio.get_running_loop()

        def report(step: float, message: str) -> None:
            asyncio.run_coroutine_threadsafe(context.session.report_progress(step, None, message), event_loop)

        text = await anyio.to_thread.run_sync(service.call, request.name, request.arguments or {}, client, report)
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=text.startswith("error: "))

    async def main() -> None:
        server = Server(
            "warpsmith", version=__version__, instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call
        )
        async with stdio_server() as (incoming, outgoing):
            with contextlib.redirect_stdout(sys.stderr):  # a contract may print
                await server.run(incoming, outgoing, server.create_initialization_options())

    with contextlib.ExitStack() as stack:
        service = Service(target, opener, terminal, stack)
        try:
            anyio.run(main)
        finally:
            service.leave()
