"""A scripted OpenAI-compatible server on loopback.

A turn is a list of tool calls, a text, a Raw or Streamed reply, or a function that makes one of those from the request.
A `provider` streams and refuses as that one's documents, and its users' reports, say that it does.
"""

import contextlib
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

PROVIDERS = ("openai", "moonshot", "openrouter", "vllm", "anthropic", "gemini", "no streaming")


class Raw(NamedTuple):
    status: int
    body: str


class Streamed(NamedTuple):
    """Each is an event's JSON, a text to send as it is, or seconds to wait."""

    parts: object
    kind: str = "text/event-stream"


def call(name, /, **arguments):
    return name, json.dumps(arguments)


def error(status, message):
    return Raw(status, json.dumps({"error": {"message": message}}))


def _chat(calls, text, number):
    tool_calls = [
        {"id": f"id{number}_{i}", "type": "function", "function": {"name": n, "arguments": a}}
        for i, (n, a) in enumerate(calls)
    ]
    message = {
        "role": "assistant",
        "content": text,
        "reasoning_content": f"thought {number}",
        "tool_calls": tool_calls or None,
    }
    usage = {
        "prompt_tokens": 1000,
        "completion_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300},
    }
    return {
        "id": "x",
        "choices": [{"index": 0, "message": message, "finish_reason": "length" if text else "tool_calls"}],
        "usage": usage,
    }


def _responses(calls, text, number):
    output = [{"type": "reasoning", "id": f"r{number}", "summary": [], "encrypted_content": f"thought {number}"}]
    output += [
        {"type": "function_call", "call_id": f"id{number}_{i}", "name": n, "arguments": a}
        for i, (n, a) in enumerate(calls)
    ]
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "id": "m", "role": "assistant", "phase": "commentary", "content": content})
    usage = {
        "input_tokens": 1000,
        "output_tokens": 100,
        "input_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300},
    }
    return {"id": "x", "status": "incomplete" if text else "completed", "output": output, "usage": usage}


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat_events(whole, provider):
    [choice], usage = whole["choices"], whole["usage"]
    message, finish = choice["message"], choice["finish_reason"]
    yield ": OPENROUTER PROCESSING\n\n" if provider == "openrouter" else delta(role="assistant", content="")
    for piece in _halves(message["reasoning_content"]):
        if provider == "openrouter":
            yield delta(
                role="assistant",
                reasoning=piece,
                reasoning_details=[{"type": "reasoning.text", "index": 0, "text": piece}],
            )
        elif provider not in ("anthropic", "gemini"):
            yield delta(**{"reasoning" if provider == "vllm" else "reasoning_content": piece})
    if provider == "openrouter":
        yield delta(reasoning_details=[{"type": "reasoning.text", "index": 0, "signature": "signed"}])
    yield from (delta(content=piece) for piece in _halves(message["content"] or "") if piece)
    for index, each in enumerate(message["tool_calls"] or ()):
        if provider == "gemini":  # whole, and with no index
            yield delta(
                role="assistant", tool_calls=[each | {"extra_content": {"google": {"thought_signature": "signed"}}}]
            )
            continue
        yield delta(
            tool_calls=[each | {"index": index, "function": {"name": each["function"]["name"], "arguments": ""}}]
        )
        for piece in _halves(each["function"]["arguments"]):
            yield delta(tool_calls=[{"index": index, "id": None, "function": {"name": None, "arguments": piece}}])
    last = delta("stop" if provider == "gemini" and finish == "tool_calls" else finish)
    if provider == "gemini":  # 60 of the output are thoughts
        usage = usage | {"completion_tokens": 40, "total_tokens": 1100}
    if provider == "moonshot":
        last["choices"][0]["usage"] = usage
    yield last
    yield from [{"choices": [], "usage": usage}] * (provider != "moonshot")
    yield "data: [DONE]\n\n"


def _responses_events(whole):
    yield {"type": "response.created", "response": {"status": "in_progress", "output": [], "error": None}}
    yield from ({"type": "response.output_item.done", "item": item} for item in whole["output"])
    yield {"type": f"response.{whole['status']}", "response": whole}


def _objection(request, provider):
    for message in (each for each in request.get("messages", ()) if each["role"] == "assistant"):
        calls, blocks = message.get("tool_calls"), message.get("reasoning_details", [{}])
        if not (calls or message.get("content")):
            return "the message with role 'assistant' must not be empty"
        if calls == [] or (calls and message.get("content") == ""):
            return "text content is empty"
        if provider == "moonshot" and calls and "reasoning_content" not in message:
            return "thinking is enabled but reasoning_content is missing in assistant tool call message"
        if provider == "gemini" and calls and "signed" not in json.dumps(calls[0]):
            return "Function call is missing a thought_signature"
        if provider == "openrouter" and not all(each.get("text") and each.get("signature") for each in blocks):
            return "Invalid `signature` in `thinking` block"
    return None


class ScriptedServer:
    def __init__(self, *turns, afterwards=None, provider="openai"):
        self.turns, self.requests, self.keys, self.headers = list(turns), [], [], []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # the client left, or was killed
                    self.send(self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

            def answer(self, request):
                outer.requests.append(request)
                outer.keys.append(self.headers["Authorization"])
                outer.headers.append(str(self.headers))
                if objection := _objection(request, provider):
                    return error(400, objection)
                turn = outer.turns.pop(0) if outer.turns else afterwards or [call("finish")]
                turn = turn(request) if callable(turn) else turn
                if isinstance(turn, Raw | Streamed):
                    return turn
                calls, text = ([], turn) if isinstance(turn, str) else (turn, None)
                is_chat = not self.path.endswith("/responses")
                whole = (_chat if is_chat else _responses)(calls, text, len(outer.requests))
                if provider == "no streaming" or not request.get("stream"):
                    return Raw(200, json.dumps(whole))
                return Streamed(_chat_events(whole, provider) if is_chat else _responses_events(whole))

            def send(self, turn):
                status, (parts, kind) = (
                    (200, turn) if isinstance(turn, Streamed) else (turn.status, ([turn.body], "application/json"))
                )
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                for part in parts:
                    if isinstance(part, float):
                        time.sleep(part)
                    else:
                        self.wfile.write((part if isinstance(part, str) else f"data: {json.dumps(part)}\n\n").encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def history(self):
        """Of the longest attempt."""
        return max((request.get("messages") or request["input"] for request in self.requests), key=len)

    @property
    def briefings(self):
        """What each attempt began with."""
        return [request["messages"] for request in self.requests if len(request["messages"]) == 3]

    @property
    def results(self):
        """What the tools answered, in order."""
        answers = [item for item in self.history if item.get("role") == "tool" or "output" in item]
        return [item.get("output") or item["content"] for item in answers]


def edits(old, new):
    """A model with no memory of its own. Each attempt makes one new edit, in which {} is a number, and finishes."""
    numbers = itertools.count(1)

    def turn(request):
        if len(request["messages"]) > 3:
            return [call("finish")]
        number = next(numbers)
        return [call("edit", old=old, new=new.format(number)), call("evaluate", reason=f"Edit {number}")]

    return turn
