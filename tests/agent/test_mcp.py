"""`warpsmith mcp`, with the official client."""

import os

import anyio
import pytest
from mcp import Client, StdioServerParameters
from support import BARRIER, FASTER, ROW_NORM, cli, command

from warpsmith.agent.tools import TOOLS


def talk(script, *arguments, mode="auto"):
    async def main():
        program, *rest = command("mcp", *arguments, "--estimate", "--gpu", "gb300", "--trials", 2)
        async with Client(StdioServerParameters(command=program, args=rest, env=dict(os.environ)), mode=mode) as client:

            async def ask(name, fails=False, **values):
                result = await client.call_tool(name, values)
                assert result.is_error == fails, result.content[0].text
                return result.content[0].text

            await script(client, ask)

    anyio.run(main)


@pytest.mark.processes
def test_another_agent_edits_under_the_same_gates_ledger_and_review(tmp_path):
    run = tmp_path / "run"

    async def script(client, ask):
        assert [tool.name for tool in (await client.list_tools()).tools] == ["start", *TOOLS]
        assert "RMSNorm over rows" in await ask("start")
        assert "occurs 0 times" in await ask("edit", True, old="nowhere", new="")
        assert "file: Input should be" in await ask("write", True, file="contract.py", content="")
        await ask("edit", old=BARRIER, new="")
        assert "fail at the sync gate" in await ask("evaluate", reason="No barrier")
        cli("hint", run, "Trigger early")
        assert "A hint from the user: Trigger early" in await ask("checkout", candidate="best")
        await ask("edit", old=FASTER[0], new=FASTER[1])
        heard = []

        async def hear(progress, total, message):
            heard.append((progress, message))

        result = await client.call_tool("evaluate", {"reason": "Trigger early"}, progress_callback=hear)
        assert "x as fast" in result.content[0].text
        assert heard == sorted(heard) and "c2: quick evaluation: 1 of 2 cases" in dict(heard).values()
        assert "is the best so far" in await ask("finish")
        await ask("edit", old="import cutlass\n", new="import cutlass  # left behind\n")

    talk(script, ROW_NORM, "--run-dir", run)
    review, _ = cli("review", run)
    assert [each["verdict"] for each in review["candidates"]] == ["pass", "fail", "pass", "pass", "incomplete"]
    assert review["best"] == "c3" and review["candidates"][1]["risks"][0]["what"] == "removes sync_threads"
    assert "over MCP" in cli("review", run, "--show", "c2")[1]

    async def again(_, ask):
        assert "c4: Edits that the agent had not yet evaluated -> pass" in await ask("start")

    talk(again, ROW_NORM, "--run-dir", run, mode="legacy")


def test_a_client_may_choose_only_a_built_in_target(tmp_path):
    async def script(_, ask):
        assert "call start with a target: attn_res" in await ask("read", True)
        assert "unknown target" in await ask("start", True, target=str(ROW_NORM))

    talk(script, "--run-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()
