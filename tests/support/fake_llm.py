"""A scripted OpenAI-compatible server on loopback.

A turn is a list of tool calls, a text, a Raw reply, or a function that makes one of those from the request.
"""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Raw(NamedTuple):
    status: int
    body: str


def call(name, **arguments):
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


class ScriptedServer:
    def __init__(self, *turns, afterwards=None):
        self.turns, self.requests, self.keys = list(turns), [], []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # the client left, or was killed
                    self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

            def answer(self, request):
                outer.requests.append(request)
                outer.keys.append(self.headers["Authorization"])
                turn = outer.turns.pop(0) if outer.turns else afterwards or [call("finish")]
                turn = turn(request) if callable(turn) else turn
                if not isinstance(turn, Raw):
                    build = _responses if self.path.endswith("/responses") else _chat
                    calls, text = ([], turn) if isinstance(turn, str) else (turn, None)
                    turn = Raw(200, json.dumps(build(calls, text, len(outer.requests))))
                self.send_response(turn.status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                self.wfile.write(turn.body.encode())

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
