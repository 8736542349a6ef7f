"""The live proposer: a model calls tools until it finishes or its budget is spent.

The transcript is written at every step, with the working copy, so a killed run goes on mid-turn.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from warpsmith.agent.budget import Budget
from warpsmith.agent.models import BadReply, Call, ContextFull, EndpointError, Item, Model
from warpsmith.agent.tools import Desk, call_tool, numbered, schemas
from warpsmith.agent.workshop import Workshop
from warpsmith.evaluators import feedback
from warpsmith.files import read_text
from warpsmith.kernels.target import HELPERS, Candidate
from warpsmith.runs.log import Log

PATIENCE = 3  # useless replies in a row
_PROMPTS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "prompts"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_NUDGES = {
    False: "Go on with a tool call, or call finish.",
    True: "Your reply was cut off. Think less at once, and make a smaller edit.",
}


class Conversation:
    def __init__(self, model: Model, shop: Workshop, budget: Budget) -> None:
        assert shop.run.best
        self._model, self._shop, self._budget = model, shop, budget
        self._log = Log(shop.run.folder / "transcript.jsonl")
        self._desk = Desk(shop, budget, model.endpoint.model, shop.run.best, shop.run.candidate(shop.run.best))
        self._items: list[Item] = []
        self._pending: list[Call] = []
        self._saved: dict[str, Any] = {}
        for record in self._log.records:
            self._apply(record)
        if self._saved:
            self._desk.base, self._desk.draft = (
                shop.run.entries[self._saved["base"]],
                Candidate.from_files(self._saved["files"]),
            )
        contexts = self._log.events("context")
        if not contexts or (contexts[-1]["api"], contexts[-1]["model"]) != (model.api, model.endpoint.model):
            self._fresh_context()

    def run(self) -> str:
        """Returns why it stopped, or raises EndpointError. Either way, edits that it left become a candidate."""
        try:
            reason = self._converse()
        except EndpointError:
            self._keep_edits()
            raise
        self._keep_edits()
        return reason

    def _converse(self) -> str:
        useless = 0
        while useless < PATIENCE:
            while self._pending:
                self._answer(self._pending[0])
            if self._desk.finished:
                return "the model finished"
            if reason := self._budget.exhausted():
                return reason
            useless = 0 if self._step() else useless + 1
        return f"the model gave {PATIENCE} replies in a row with no usable tool call"

    def _step(self) -> bool:
        """Asks for one reply. Returns whether it called a tool."""
        self._shop.observer.status(f"asking {self._model.endpoint.model}")
        try:
            reply = self._model.reply(self._items, schemas())
        except BadReply as error:
            self._budget.spend(steps=1)
            self._shop.observer.say(f"The endpoint's reply cannot be read ({error}).")
            return False
        except ContextFull as error:
            if self._log.records[-1]["event"] == "context":
                raise EndpointError(f"the model's context cannot hold the task ({error})", users_fault=True) from None
            self._shop.observer.say("The model's context is full. It goes on from a summary of the run.")
            self._fresh_context()
            return False
        self._budget.spend(steps=1, usage=reply.usage)
        nudge = [] if reply.calls else [{"role": "user", "content": _NUDGES[reply.cut_off]}]
        self._record("reply", items=reply.items + nudge, calls=[asdict(call) for call in reply.calls])
        return bool(reply.calls)

    def _answer(self, call: Call) -> None:
        self._shop.observer.status(f"tool: {call.name}")
        text = call_tool(self._desk, call.name, call.arguments)
        if text.startswith("error: "):
            self._shop.observer.say(
                f"The model's call of {call.name} failed: {text.splitlines()[0].removeprefix('error: ')}"
            )
        state = {"base": self._desk.base.id, "files": self._desk.draft.files()}
        changed = {"desk": state} if state != self._saved else {}
        self._record("result", items=[self._model.tool_result(call, text)], **changed)

    def _keep_edits(self) -> None:
        if not self._shop.run.find(self._desk.draft):
            self._desk.submit("Edits that the model had not yet evaluated")

    def _fresh_context(self) -> None:
        run, evaluator, desk = self._shop.run, self._shop.evaluator, self._desk
        assert run.best and run.best.verdict
        system = _PROMPTS.get_template("system.md").render(
            gpu=evaluator.gpu, source=evaluator.source, helpers=read_text(HELPERS)
        )
        task = _PROMPTS.get_template("task.md").render(
            target=evaluator.target.name,
            contract=evaluator.contract.description,
            kernel=numbered(desk.draft.kernel),
            space=desk.draft.space,
            base=desk.base.id,
            best=f"{run.best.id}: {feedback.describe(run.best.verdict)}",
            tried=[(entry, feedback.headline(entry.verdict)) for entry in run.entries.values() if entry.verdict][-30:],
            limits=self._budget.limits,
        )
        items = [{"role": "system", "content": system}, {"role": "user", "content": task}]
        self._record("context", api=self._model.api, model=self._model.endpoint.model, items=items)

    def _record(self, event: str, **fields: Any) -> None:
        self._apply(self._log.append(event=event, **fields))

    def _apply(self, record: dict[str, Any]) -> None:
        self._items = [*(self._items if record["event"] != "context" else ()), *record["items"]]
        self._pending = (
            self._pending[1:] if record["event"] == "result" else [Call(**call) for call in record.get("calls", ())]
        )
        self._saved = record.get("desk", self._saved)
