"""A stand-in for `vllm serve` on loopback, with a step time, an acceptance and faults that a test chooses.

As a program it takes vLLM's flags. Each position accepts 60% of what the one before did, and 80% under `block`.
"""

import argparse
import json
import os
import random
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points


def scrape_text(accepted, verified, drafts, model="tiny", engine=0, started=1.0, generated=0):
    labels = f'engine="{engine}",model_name="{model}"'
    lines = [f"process_start_time_seconds {started}"] * (engine == 0)
    lines += ["# TYPE vllm:generation_tokens_total counter", f"vllm:generation_tokens_total{{{labels}}} {generated}"]
    if accepted:
        lines.append(f"vllm:spec_decode_num_drafts_total{{{labels}}} {drafts}")
        lines.append(f"vllm:spec_decode_num_accepted_tokens_total{{{labels}}} {sum(accepted)}")
    for kind, counts in (("accepted", accepted), ("verified", verified)):
        name = f"vllm:spec_decode_num_{kind}_tokens_per_pos_total"
        lines += [f'{name}{{{labels},position="{i}"}} {count}' for i, count in enumerate(counts)]
    return "\n".join(lines) + "\n"


class FakeServer:
    def __init__(self, step=0.002, drafts=0, keeps=0.6, vllm=True, word="ok", key=None, port=0, context=4096, block=1):
        """`vllm` may name its frontend. Its prefix cache keeps whole blocks of `block` words."""
        self.block, self.hits, self.counts_hits, self.reports_hits, self._cached = block, 0, bool(vllm), not vllm, set()
        self.probes = []
        """The questions on its quality. They are not among `requests`."""
        self.position = None
        """If it gives log-probabilities: from a question's words and a position, the token and the likeliest ones."""
        self.forced = None
        """If it echoes them: that of every forced token."""
        self.step, self.keeps, self.vllm, self.word, self.key, self.context = step, keeps, vllm, word, key, context
        self.accepted, self.verified, self.verifies, self.started = [0] * drafts, [0] * drafts, 0, time.time()
        self.requests, self.spans, self.keys = [], [], []
        self.fault = lambda number: None
        """By the request's number: "cut", "error", "slow", "garbage", "die", "reset" or "empty"."""
        self._lock, self._rng, self._empty = threading.Lock(), random.Random(0), False
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                page = outer.page(self.path)
                refused = outer.key and self.headers["Authorization"] != f"Bearer {outer.key}"
                self.send_response(401 if refused else 404 if page is None else 200)
                self.end_headers()
                self.wfile.write((page if isinstance(page, str) else json.dumps(page)).encode())

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if not self.path.endswith("completions"):
                    return self.send_error(404)
                try:
                    outer.complete(self, body)
                except ConnectionError:
                    return None

            def log_message(self, *_):
                pass

        ThreadingHTTPServer.request_queue_size = 128
        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def page(self, path):
        if path == "/v1/models":
            return {
                "data": [
                    {
                        "id": "tiny",
                        "owned_by": "vllm" if self.vllm is True else self.vllm,
                        "max_model_len": self.context,
                    }
                ]
            }
        text = "" if self._empty else scrape_text(self.accepted, self.verified, self.verifies, started=self.started)
        text += f"vllm:prefix_cache_hits_total {self.hits}\n" * bool(text and self.counts_hits)
        return {"/version": {"version": "0.35.0"}, "/metrics": text}.get(path) if self.vllm else None

    def answer_probe(self, handler, body):
        self.probes.append(body)
        if body.get("echo"):
            words = body["prompt"].split()
            logprobs = self.forced and {"tokens": words, "token_logprobs": [None, *[self.forced] * len(words[1:])]}
            events, form = [{"choices": [{"logprobs": logprobs}]}], "{}"
        else:
            question, events, form = body["messages"][-1]["content"], [], "data: {}\n\n"
            for index in range(body["max_completion_tokens"]):
                token, likeliest = self.position(question, index) if self.position else (f" {self.word}", None)
                top = [{"token": each, "logprob": value} for each, value in (likeliest or {}).items()]
                logprobs = likeliest and {
                    "content": [{"token": token, "logprob": likeliest[token], "top_logprobs": top}]
                }
                events.append({"choices": [{"delta": {"reasoning": token}, "logprobs": logprobs}]})
            usage = {"prompt_tokens": 1, "completion_tokens": len(events)}
            events.append({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage})
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write("".join(form.format(json.dumps(event)) for event in events).encode())

    def cached_words(self, body, words):
        prefixes = [
            hash((body.get("cache_salt"), *words[:end])) for end in range(self.block, len(words) + 1, self.block)
        ]
        with self._lock:
            hit = self.block * sum(prefix in self._cached for prefix in prefixes)
            self._cached.update(prefixes)
            self.hits += hit
        return hit

    def complete(self, handler, body):
        if body.get("logprobs"):
            return self.answer_probe(handler, body)
        with self._lock:
            self.requests.append(body)
            self.keys.append(handler.headers["Authorization"])
            fault, began = self.fault(len(self.requests)), time.monotonic()
        self.started += fault == "reset"
        self._empty |= fault == "empty"
        if fault == "die":
            return self.__exit__()
        if fault == "error":
            return handler.send_error(500)
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.end_headers()

        def send(**event):
            handler.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

        def tokens(count, **more):
            text = f" {self.word}" * count
            send(choices=[{"index": 0, "delta": {"content": text}, "text": text, **more}])

        left = total = body.get("max_completion_tokens") or body["max_tokens"]
        if "messages" in body:
            send(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}])
        time.sleep(30 if fault == "slow" else 10 * self.step)
        count = 1
        while (left := left - count) > 0:
            tokens(count)
            if fault in ("cut", "garbage"):
                return handler.wfile.write(b"data: <html>\n\n" * (fault == "garbage"))
            time.sleep(self.step)
            count = min(left, self._verify())
        self.spans.append((body, began, time.monotonic()))
        tokens(count, finish_reason="length")
        sent = " ".join(message["content"] for message in body.get("messages", [])) or body["prompt"]
        details = {"cached_tokens": self.cached_words(body, sent.split())}
        usage = {"prompt_tokens": len(sent.split()), "completion_tokens": total}
        send(choices=[], usage=usage | {"prompt_tokens_details": details if self.reports_hits else None})
        return handler.wfile.write(b"data: [DONE]\n\n")

    def _verify(self):
        with self._lock:
            taken = next((i for i in range(len(self.accepted)) if self._rng.random() >= self.keeps), len(self.accepted))
            self.verifies += 1
            for position in range(len(self.accepted)):
                self.verified[position] += 1
                self.accepted[position] += position < taken
        return 1 + taken

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--speculative-config", type=json.loads, default={})
    parser.add_argument("--diary", help="gets a line at each start")
    parser.add_argument("--refuse-drafts", type=int)
    parser.add_argument("--additional-config", type=json.loads, default={})
    parser.add_argument("--plugin", default="ACTIVE", help="what its log says of our kernels; none for no plugin")
    parser.add_argument("--headless", action="store_true")
    flags, _ = parser.parse_known_args()
    drafts = flags.speculative_config.get("num_speculative_tokens", 0)
    if drafts == flags.refuse_drafts:
        raise SystemExit("out of memory")
    keeps = 0.8 if flags.speculative_config.get("rejection_sample_method") == "block" else 0.6
    if "warpsmith" in flags.additional_config and flags.plugin != "none":
        print(f"warpsmith export 0123abcd\n  layers is {flags.plugin}, why: rows 1x8 (1.25x measured), 2x8", flush=True)
    synthetic = flags.speculative_config.get("rejection_sample_method") == "synthetic"
    word, plugins = f"any{os.getpid()}"[::-1] if synthetic else "ok", entry_points(group="vllm.general_plugins").names
    with FakeServer(0.004, drafts, keeps, port=0 if flags.headless else flags.port, word=word):
        with open(flags.diary, "a") as file:
            print(json.dumps({"pid": os.getpid(), "argv": sys.argv, "plugins": sorted(plugins)}), file=file)
        time.sleep(600)


if __name__ == "__main__":
    main()
