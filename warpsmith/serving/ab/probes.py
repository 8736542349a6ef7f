"""Asks a server the questions by which its quality is judged. No answer here is timed."""

import secrets
from dataclasses import replace
from itertools import cycle, islice

from warpsmith.files import digest
from warpsmith.serving.ab import client
from warpsmith.serving.ab.endpoint import Endpoint, ServerFault
from warpsmith.serving.ab.loads import Workload
from warpsmith.serving.ab.results import Answers, Request
from warpsmith.serving.ab.traffic import ChatRequest, Task, Turn

TOKENS = 32
_QUESTIONS = (
    "Write a Python function that merges two sorted lists.",
    "What is 37 times 43? Show the steps.",
    "Explain in two sentences why the sky is blue.",
    "Translate into French: the train leaves at half past seven.",
    "List the planets of the solar system in order.",
    "Write an SQL query that counts the orders of each customer.",
    "用一句话解释什么是递归。",
    "Give a JSON object for a book with a title, a year and two authors.",
)
_PASSAGES = (
    "Water expands as it freezes, so ice floats, and a lake keeps a liquid floor all through the winter.",
    "def mean(values):\n    if not values:\n        return None\n    return sum(values) / len(values)\n",
    "The sum of the first n odd numbers is n squared: 1 + 3 = 4, 1 + 3 + 5 = 9, and 1 + 3 + 5 + 7 = 16.",
    "Le marché ouvre à huit heures, et les pêcheurs y apportent ce qu'ils ont pris pendant la nuit.",
)


def ask(endpoint: Endpoint, workload: Workload, prompts: int, synthetic: bool) -> Answers:
    """Twice: with the load's users, so that its kernels run, and with other batches, which round in other ways."""
    load, chats = workload.load, _questions(workload, max(prompts, workload.load.concurrency))
    other_users = 4 if load.concurrency < 4 else load.concurrency // 2 + 1

    def once(users: int) -> list[Request]:
        greedy = load.model_copy(update={"concurrency": users, "temperature": 0})
        return client.play(endpoint, greedy, [Task([Turn([chat])]) for chat in chats], secrets.token_hex(16))

    first = once(load.concurrency)
    if all(request.error for request in first):  # perhaps for want of log-probabilities
        chats = [replace(chat, logprobs=False) for chat in chats]
        first = once(load.concurrency)
    return Answers(
        load=load.name,
        content=digest([chat.messages for chat in chats], _PASSAGES)[:16],
        synthetic=synthetic,
        decoded=[first, once(other_users)],
        forced=[_forced(endpoint) for _ in range(2)],
    )


def _questions(workload: Workload, count: int) -> list[ChatRequest]:
    """The user's prompts, if the load has any."""
    if workload.load.kind == "prompts":
        prompts = [task.turns[0].requests[0].messages for task in islice(workload.tasks(0), count)]
    else:
        questions = enumerate(islice(cycle(_QUESTIONS), count), 1)
        prompts = [[{"role": "user", "content": f"Question {number}. {text}"}] for number, text in questions]
    return [ChatRequest(messages, TOKENS, logprobs=True) for messages in prompts]


def _forced(endpoint: Endpoint) -> list[tuple[str, float]]:
    """Each token of the passages with its log-probability. Empty if the server does not echo those."""
    found = []
    for passage in _PASSAGES:
        body = {"model": endpoint.model["id"], "prompt": passage, "max_tokens": 1, "echo": True, "logprobs": 1}
        try:
            given = endpoint.post("/v1/completions", body).json()["choices"][0]["logprobs"]
            pairs = list(zip(given["tokens"], given["token_logprobs"], strict=True))[1:-1]  # the last is its own
            found += [(str(token), client.log_probability(value)) for token, value in pairs]
        except (ServerFault, ValueError, LookupError, TypeError):
            return []
    return found
