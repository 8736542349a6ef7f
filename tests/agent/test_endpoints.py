"""The client against each provider's ways, and what it sends and spends."""

import itertools
import json

import pytest
from support import FASTER, ROW_NORM, cli
from support.fake_llm import PROVIDERS, Raw, ScriptedServer, Streamed, call, delta, error

from warpsmith.agent.campaign import Search
from warpsmith.agent.models import MODELS, ContextFull, Endpoint, EndpointError, Meter
from warpsmith.billing import Usage
from warpsmith.runs.log import Log

IMPROVE = [call("edit", old=FASTER[0], new=FASTER[1]), call("evaluate", reason="Trigger early")]
BRIEFING = [{"role": role, "content": role} for role in ("system", "user", "user")]
IMPATIENT = Search(outage_seconds=0)


def ask(server, items=BRIEFING, api="chat", model="scripted", **endpoint):
    meter = Meter()
    return MODELS[api](Endpoint(model, server.url, **endpoint)).reply(items, [], meter, lambda: True), meter


def keep_alive(part=": OPENROUTER PROCESSING\n\n", kind="text/event-stream"):
    return lambda _: Streamed(itertools.cycle([part, 0.05]), kind)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_calls_reasoning_and_tokens_arrive_whole_and_go_back(provider):
    with ScriptedServer(IMPROVE, provider=provider) as server:
        reply, meter = ask(server)
        assert [(each.name, each.arguments) for each in reply.calls] == IMPROVE
        assert meter.usage == Usage(100, 600, 300, 100) and len({each.id for each in reply.calls}) == 2
        assert ("thought 1" in json.dumps(reply.items)) == (provider not in ("anthropic", "gemini"))
        results = [{"role": "tool", "tool_call_id": each.id, "content": "done"} for each in reply.calls]
        assert ask(server, [*BRIEFING, *reply.items, *results])[0].calls[0].name == "finish"


def test_a_reply_may_think_for_longer_than_the_time_out():
    thinking = [part for _ in range(30) for part in (delta(reasoning_content="hm "), 0.1)]
    with ScriptedServer(Streamed([*thinking, delta("stop", content="So.")])) as server:
        reply, meter = ask(server, timeout_s=2)
    assert reply.items[0]["reasoning_content"] == "hm " * 30 and len(server.requests) == 1 and meter.usage.output == 31


@pytest.mark.parametrize(
    ("api", "turn"),
    [
        ("chat", keep_alive()),
        ("chat", keep_alive("\n", "application/json")),
        ("chat", keep_alive(delta(role="assistant", content=""))),
        ("responses", keep_alive({"type": "keepalive"})),
    ],
)
def test_a_keep_alive_is_no_token(api, turn):
    with ScriptedServer(turn) as server, pytest.raises(EndpointError, match=r"no token for 0\.5 s"):
        ask(server, api=api, timeout_s=0.5)


def test_the_runs_time_ends_a_reply_which_is_paid_for(optimize):
    run, _, _ = optimize(ScriptedServer(), minutes=0)
    server = ScriptedServer(keep_alive(delta(reasoning_content="hm ")))
    _, ending, budget = optimize(server, minutes=(run.spent("seconds") + 8) / 60, dollars=1e6)
    assert (ending.status, ending.cause, len(server.requests)) == (0, "budget", 1) and "minutes" in ending.reason
    assert (budget.total("steps"), budget.total("requests")) == (0, 1) and budget.total("dollars") > 1


def test_every_request_is_counted_and_only_an_accepted_one_is_billed(optimize):
    cut = Streamed([delta(reasoning_content="x" * 3000)])
    server = ScriptedServer(error(429, "slow down"), cut, error(503, "down"), [call("finish")])
    run, _, budget = optimize(server, steps=1, dollars=100)
    usages = [each["usage"] for each in run.ledger.events("spent") if each["requests"]]
    assert [usage["output"] for usage in usages] == [0, 1000, 0, 100] and usages[1]["input"] > 1000
    assert budget.total("requests") == len(server.requests) == 4 and usages[0]["input"] == 0


def in_200(**fields):
    return Raw(200, json.dumps({"error": fields}))


@pytest.mark.parametrize(
    ("api", "turn", "status", "words"),
    [
        ("chat", in_200(message="Insufficient credits", code=402), 2, "Insufficient credits"),
        ("chat", in_200(message="Provider returned error", code=502, metadata={"raw": "is full"}), 3, "is full"),
        ("chat", Streamed([delta(content="So"), {"error": {"message": "Upstream hung up"}}]), 3, "Upstream hung up"),
        ("chat", Raw(200, "<html><style>p {}</style><h1>Sign in\x1b[2J</h1></html>"), 3, "but: Sign in[2J"),
        ("chat", Raw(200, '{"choices": []}'), 3, "before the end"),
        ("chat", Raw(200, '{"object": "error", "message": "bad tools", "code": 400}'), 2, "bad tools"),
        ("chat", Raw(429, '{"error": {"type": "exceeded_current_quota_error", "message": "Ended"}}'), 2, "Ended"),
        ("chat", Raw(400, '[{"error": {"code": 400, "message": "API key not valid"}}]'), 2, "(400: API key not valid)"),
        ("chat", Streamed([delta("stop", refusal="I cannot help")]), 2, "I cannot help"),
        ("chat", Streamed([delta("stop", content="")]), 3, "an empty reply"),
        ("responses", Streamed([{"type": "error", "code": "server_error", "message": "Sorry"}]), 3, "Sorry"),
        (
            "responses",
            Streamed([{"type": "response.failed", "response": {"error": {"code": "invalid_prompt", "message": "No"}}}]),
            2,
            "(No)",
        ),
    ],
)
def test_an_error_is_shown_as_the_refusal_or_outage_that_it_is(optimize, api, turn, status, words):
    _, ending, _ = optimize(ScriptedServer(afterwards=turn), api, search=IMPATIENT, dollars=100)
    assert (ending.status, ending.cause) == (status, "error") and words in ending.reason


@pytest.mark.parametrize(
    "turn",
    [
        error(400, "Invalid request: Your request exceeded model token limit: 262144 (requested: 269030)"),
        error(400, "This model's maximum context length is 8192 tokens"),
        error(400, "The decoder prompt (length 9000) is longer than the maximum model length of 8192."),
        error(400, "prompt is too long: 213462 tokens > 200000 maximum"),
        error(413, "Request exceeds the maximum size"),
        Raw(400, '[{"error": {"message": "The input token count (1196265) exceeds the maximum number of tokens"}}]'),
        in_200(code=400, message="Provider returned error", metadata={"raw": "x" * 500 + " prompt is too long"}),
        Streamed([{"error": {"code": "context_length_exceeded", "message": "Your input is large"}}]),
    ],
)
def test_each_providers_full_context(turn):
    with ScriptedServer(turn, error(429, "Too many tokens a minute; your token limit is 9")) as server:
        with pytest.raises(ContextFull):
            ask(server)
        with pytest.raises(EndpointError, match="not serving"):
            ask(server)


def test_a_reply_of_reasoning_alone_goes_back_with_a_text(optimize):
    server = ScriptedServer(Streamed([delta("length", reasoning_content="Hm")]), IMPROVE, provider="moonshot")
    run, ending, _ = optimize(server, dollars=100)
    assert (ending.status, run.best.id, server.history[3]["reasoning_content"]) == (0, "c1", "Hm")


def test_a_transcript_with_empty_messages_resumes(optimize, tmp_path):
    optimize(ScriptedServer([call("read")]), steps=1, dollars=100)
    read = {"id": "old", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    empty = {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    items = [empty, {"role": "user", "content": "Go on"}, empty | {"tool_calls": [read]}]
    Log(tmp_path / "run/attempts/a0.jsonl").append(
        event="reply", items=items, calls=[{"id": "old", **read["function"]}]
    )
    run, ending, _ = optimize(server := ScriptedServer(IMPROVE, provider="moonshot"), dollars=100)
    assert (ending.status, run.best.id) == (0, "c1") and "Go on" in json.dumps(server.requests[0])


def test_only_a_model_that_must_be_asked_gets_marks_for_its_cache():
    with ScriptedServer() as server:
        for model in ("anthropic/claude-x", "kimi-k3"):
            ask(server, model=model)
    marked = [["cache_control" in json.dumps(each) for each in request["messages"]] for request in server.requests]
    assert marked == [[False, True, True], [False] * 3]


def test_openais_key_and_headers_go_only_where_they_were_set_for(monkeypatch):
    secrets = {"OPENAI_ORG_ID": "org-secret", "OPENAI_CUSTOM_HEADERS": "X-Mine: secret\nAuthorization: secret"}
    for name, value in (secrets | {"THEIRS": "their-key"}).items():
        monkeypatch.setenv(name, value)
    with ScriptedServer() as server:
        ask(server)
        ask(server, named_variable="THEIRS")
        monkeypatch.delenv("OPENAI_CUSTOM_HEADERS")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
        ask(server)
    assert server.keys == ["Bearer none", "Bearer their-key", "Bearer dummy-key-1234"]
    assert ["secret" in each for each in server.headers] == [False, False, True]


@pytest.mark.parametrize(
    ("url", "own", "local"),
    [
        (None, True, False),
        ("https://eu.api.openai.com/v1", True, False),
        ("http://api.openai.com/v1", False, False),
        ("https://api.openai.com.example.invalid/v1", False, False),
        ("https://api.openai.com@example.invalid/v1", False, False),
        ("http://127.0.0.1.example.invalid/v1", False, False),
        ("http://[::1]:8000/v1", False, True),
        ("http://LOCALHOST:9/v1", False, True),
    ],
)
def test_whose_an_address_is(url, own, local):
    assert (Endpoint("m", url).key_variable == "OPENAI_API_KEY", Endpoint("m", url).is_local) == (own, local)


def test_a_model_with_no_price_needs_one_or_a_waiver_unless_it_is_local(tmp_path, monkeypatch):
    def run(*options, status=0):
        start = ("optimize", ROW_NORM, "--run-dir", tmp_path / "run", "--trials", 0, "--max-steps", 0, "--estimate")
        return cli(*start, "--model", "new", "--base-url", "http://127.0.0.1:9/v1", *options, status=status)[0]

    with monkeypatch.context() as far_away:
        far_away.setattr(Endpoint, "is_local", False)
        assert "--no-dollar-cap" in run(status=2)["error"]
        assert not (tmp_path / "run").exists()
        assert run("--no-dollar-cap")["spent"]["dollars"] is None
    assert run()["spent"]["dollars"] == 0
