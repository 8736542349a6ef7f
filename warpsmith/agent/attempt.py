"""One attempt: a model calls tools from a fresh context, until it finishes or has used its replies.

The transcript is written at every step, with the working copy, so a killed run goes on mid-turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from warpsmith.agent.briefing import Example, briefing
from warpsmith.agent.models import ContextFull, EndpointError, Item, Model, Reply, ToolCall
from warpsmith.agent.tools import call_tool
from warpsmith.agent.working_copy import WorkingCopy
from warpsmith.runs import hints
from warpsmith.runs.log import Log
from warpsmith.targets.candidate import Candidate

PATIENCE = 3  # useless replies in a row
FOLDER = "attempts"
_NUDGES = {
    False: "Go on with a tool call, or call finish.",
    True: "Your reply was cut off. Think less at once, and make a smaller edit.",
}


class Attempt:
    def __init__(
        self, name: str, model: Model, working: WorkingCopy, examples: Sequence[Example], replies: int
    ) -> None:
        self._name, self._model, self._working, self._examples, self._limit = name, model, working, examples, replies
        self._run, self._observer = working.controller.run, working.controller.observer
        (self._run.folder / FOLDER).mkdir(exist_ok=True)
        self._log = Log(self._run.folder / FOLDER / f"{name}.jsonl")
        self._items: list[Item] = []
        self._pending: list[ToolCall] = []
        self._saved: dict[str, Any] = {}
        self._hints = 0
        for record in self._log.records:
            self._apply(record)
        if self._saved:
            working.base = self._run.entries[self._saved["base"]]
            working.candidate = replace(Candidate.from_files(self._saved["files"]), library=self._run.library)
            working.finished = self._saved["finished"]
        contexts = self._log.events("context")
        if not contexts or (contexts[-1]["api"], contexts[-1]["model"]) != (model.api, model.endpoint.model):
            self._fresh_context()

    def run(self, ask: Callable[[str, list[Item]], Reply | None]) -> bool:
        """Returns whether it has ended. It has not if `ask` gives None, and can then go on in a later command."""
        useless = 0
        while True:
            while self._pending:
                self._answer(self._pending[0])
            if self._working.finished or useless >= PATIENCE or len(self._log.events("reply")) >= self._limit:
                return True
            if news := hints.read(self._run.folder)[self._hints :]:
                items = [{"role": "user", "content": f"A hint from the user: {text}"} for text in news]
                self._record("hint", items=items, hints=self._hints + len(news))
            try:
                if not (reply := ask(self._name, self._items)):
                    return False
            except ContextFull as error:
                if self._log.events("reply"):
                    self._observer.say("The model's context is full, so this attempt ends.")
                    return True
                if not self._examples:
                    raise EndpointError(f"the model's context cannot hold the task ({error})", True) from None
                self._examples = ()
                self._fresh_context()
                continue
            nudge = [] if reply.calls else [{"role": "user", "content": _NUDGES[reply.cut_off]}]
            self._record("reply", items=reply.items + nudge, calls=[asdict(call) for call in reply.calls])
            useless = 0 if reply.calls else useless + 1

    def _answer(self, call: ToolCall) -> None:
        working = self._working
        self._observer.status(f"{self._name}: {call.name}")
        text = call_tool(working, call.name, call.arguments)
        if text.startswith("error: "):
            self._observer.say(
                f"The model's call of {call.name} failed: {text.splitlines()[0].removeprefix('error: ')}"
            )
        state = {"base": working.base.id, "files": working.candidate.files(), "finished": working.finished}
        changed = {"working_copy": state} if state != self._saved else {}
        self._record("result", items=[self._model.tool_result(call, text)], **changed)

    def _fresh_context(self) -> None:
        known = len(hints.read(self._run.folder))
        parts = zip(("system", "user", "user"), briefing(self._working, self._examples, self._limit), strict=True)
        items = [{"role": role, "content": text} for role, text in parts]
        self._record("context", api=self._model.api, model=self._model.endpoint.model, items=items, hints=known)

    def _record(self, event: str, **fields: Any) -> None:
        with self._run.mutex:
            self._run.require_open()
            self._apply(self._log.append(event=event, **fields))

    def _apply(self, record: dict[str, Any]) -> None:
        self._items = [*(self._items if record["event"] != "context" else ()), *record["items"]]
        self._pending = (
            self._pending[1:] if record["event"] == "result" else [ToolCall(**call) for call in record.get("calls", ())]
        )
        self._saved = record.get("working_copy") or record.get("desk") or self._saved  # the second in run format 2
        self._hints = record.get("hints", self._hints)
