"""Lets an agent that has only warpsmith's MCP tools work on each problem of problems.toml. See docs/search-study.md.

python benchmarks/search_study/study.py make FOLDER DEFINITIONS   # a target for each, from its definition
python benchmarks/search_study/study.py serve FOLDER NAME         # holds one MCP session, and counts its evaluations
python benchmarks/search_study/study.py call FOLDER NAME TOOL     # the agent's only command; JSON arguments on stdin
"""

import json
import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PROBLEMS = tomllib.loads((HERE / "problems.toml").read_text(encoding="utf-8"))
EVALUATIONS, COUNTED = 40, ("evaluate", "experiment", "tune")


def make(folder: Path, definitions: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, problem in ((name, each) for name, each in PROBLEMS.items() if not (folder / name).exists()):
        inputs = {key: {"type": "scalar", "value": value} for key, value in problem.get("scalars", {}).items()}
        inputs |= {key: {"type": "random"} for key in problem.get("tensors", ())}
        lines = (json.dumps({"axes": axes, "inputs": inputs}) + "\n" for axes in problem["workloads"])
        (workloads := folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        definition = (HERE.parents[1] if "/" in problem["definition"] else Path(definitions)) / problem["definition"]
        command = ["new", folder / name, "--from", definition, "--workloads", workloads]
        subprocess.run([sys.executable, "-m", "warpsmith", *map(str, command)], check=True)


def serve(folder: Path, name: str) -> None:
    import anyio
    from mcp import Client, StdioServerParameters

    log = folder / f"{name}.calls"

    async def answer(client: Any, tool: str, arguments: dict[str, Any]) -> str:
        if tool == "tools":
            tools = (await client.list_tools()).tools
            return "\n".join(f"{each.name}: {each.description} {each.input_schema['properties']}" for each in tools)
        used = sum(line in COUNTED for line in log.read_text().split()) + (tool in COUNTED)
        if tool in COUNTED and used > EVALUATIONS:
            return f"All {EVALUATIONS} evaluations are used. Call finish."
        log.write_text(f"{log.read_text()}{tool}\n")
        result = await client.call_tool(tool, arguments)
        return result.content[0].text + f"\n[{used} of {EVALUATIONS} evaluations used]" * (tool in COUNTED)

    async def main() -> None:
        command = ["-m", "warpsmith", "mcp", str(folder / name), "--run-dir", str(folder / f"{name}.run"), "--estimate"]
        log.touch()
        (folder / f"{name}.socket").unlink(missing_ok=True)
        async with Client(StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))) as client:
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(str(folder / f"{name}.socket"))
                server.listen()
                while True:
                    connection, _ = await anyio.to_thread.run_sync(server.accept)
                    with connection, connection.makefile(encoding="utf-8") as request:
                        connection.sendall((await answer(client, *json.loads(request.readline()))).encode())

    anyio.run(main)


def call(folder: Path, name: str, tool: str, field: str = "") -> None:
    """With `field`, standard input is that argument's text."""
    text = sys.stdin.read()
    arguments = {field: text} if field else json.loads(text or "{}", strict=False)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(folder / f"{name}.socket"))
        connection.sendall(json.dumps([tool, arguments]).encode() + b"\n")
        print(connection.makefile(encoding="utf-8").read())


if __name__ == "__main__":
    action: Any = {"make": make, "serve": serve, "call": call}[sys.argv[1]]
    action(Path(sys.argv[2]).absolute(), *sys.argv[3:])
