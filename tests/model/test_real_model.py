"""The loop against a real small model under llama.cpp, on loopback. It checks the protocol, not the model's skill."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from small_model import write_gguf
from support import ROW_NORM, cli

from warpsmith.serving.ab.endpoint import Endpoint
from warpsmith.serving.ab.launcher import Command, Launch

pytestmark = pytest.mark.model
HERE, KEY = Path(__file__).parent, "dummy-key-1234"


@pytest.fixture
def url(tmp_path):
    assert shutil.which("llama-server"), "this test needs llama.cpp's llama-server on the PATH; conda-forge has it"
    if not (weights := HERE.parents[1] / "build" / "smollm2-1.7b.gguf").exists():
        write_gguf(weights)
    flags = [
        "-m",
        weights,
        "--chat-template-file",
        HERE / "tools.jinja",
        "--jinja",
        "--api-key",
        KEY,
        "--host",
        "127.0.0.1",
    ]
    line = (
        shlex.join(map(str, ["llama-server", *flags, "-c", 8192, "-np", 1, "-n", 120, "--temp", 0])) + " --port {port}"
    )
    with Launch(Command(line)).running(Endpoint("", KEY), tmp_path / "server.log") as endpoint:
        yield f"{endpoint}/v1"


def test_the_protocol(url, tmp_path):
    run, hint = tmp_path / "run", "Call the profile tool first."
    options = ("--model", "smollm2", "--base-url", url, "--run-dir", run, "--hint", hint, "--attempt-steps", 2)
    result, shown = cli(
        "optimize", ROW_NORM, *options, "--max-steps", 4, "--model-timeout", 1800, "--trials", 0, "--estimate"
    )
    records = [
        json.loads(line) for file in sorted(run.glob("attempts/*.jsonl")) for line in file.read_text().splitlines()
    ]
    calls = [call["id"] for record in records for call in record.get("calls", ())]
    answers = [record["items"][0]["tool_call_id"] for record in records if record["event"] == "result"]
    assert calls and calls == answers and result["stopped_by"] in ("budget", "done"), shown
    assert sum(record["event"] == "context" for record in records) >= 2

    spent = [json.loads(line) for line in (run / "ledger.jsonl").read_text().splitlines()]
    first, *later = [each["usage"] for each in spent if each.get("tokens")]
    assert all(usage["cache_read"] > first["input"] / 2 for usage in later)  # in the second attempt too
    assert KEY not in shown and not any(KEY.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())
