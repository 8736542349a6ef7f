"""OpenAI's Responses API."""

import json
from collections.abc import AsyncIterator
from typing import Any

import openai

from warpsmith.agent.models.base import Item, Meter, Model, Reply, ToolCall, mended_call
from warpsmith.agent.models.refusals import EndpointError, ProviderSaid

_ENDS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesModel(Model):
    api = "responses"

    def tool_result(self, call: ToolCall, text: str) -> Item:
        return {"type": "function_call_output", "call_id": call.id, "output": text}

    def _open(self, client: openai.AsyncOpenAI, items: list[Item], tools: list[Item]) -> Any:
        # Every item is replayed and nothing is stored: not every server has previous_response_id.
        request: dict[str, Any] = {
            "input": items,
            "tools": [{"type": "function", "strict": False, **tool} for tool in tools],
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "stream": True,
        }
        if self.endpoint.reasoning_effort:
            request["reasoning"] = {"effort": self.endpoint.reasoning_effort}
        if self.endpoint.caches_only_if_asked:
            request["extra_body"] = {"cache_control": {"type": "ephemeral"}}
        return client.responses.with_streaming_response.create(model=self.endpoint.model, **request)

    async def _read(self, events: AsyncIterator[Item], meter: Meter, position: int) -> Reply:
        done, response = list[Item](), None
        async for event in events:
            meter.hear(len(str(event.get("delta", ""))))
            if event.get("type") == "response.output_item.done":
                done.append(event["item"])
                meter.hear(1)  # a block of hidden reasoning has no other sign of life
            if event.get("type") in _ENDS or "output" in event:
                response = event.get("response", event)
                break
        if response is None:
            raise EndpointError("the model's endpoint ended its reply before the end")
        output = self._without_key(response.get("output") or done)
        meter.hear(max(0, len(json.dumps(output)) - meter.received) * bool(output))
        meter.count(response.get("usage", {}), "input_tokens", "output_tokens")
        _require_an_answer(response, output)
        calls = [
            mended_call(item, "call_id", item, f"{position}_{index}")
            for index, item in enumerate(output)
            if item["type"] == "function_call"
        ]
        while output and output[-1]["type"] == "reasoning":  # the API refuses reasoning that nothing follows
            output.pop()
        return Reply(output, calls, response.get("status") == "incomplete")


def _require_an_answer(response: Item, output: list[Item]) -> None:
    if response.get("error") or response.get("status") == "failed":
        raise ProviderSaid(response.get("error") or "the response failed")
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    refusal = next((part["refusal"] for part in parts if "refusal" in part), None)
    if refusal or response.get("incomplete_details", {}).get("reason") == "content_filter":
        raise ProviderSaid({"type": "content_filter", "message": refusal or "a filter stopped it"})
    if not output and response.get("status") != "incomplete":
        raise EndpointError("the model's endpoint sent an empty reply")
