"""A run of 2,000 candidates. Goals: resuming it, and opening its review, each take under 5 s.

The candidates are different edits of kda_decode in four lineages. To save two hours, they share two real verdicts.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

from warpsmith.agent.controller import RunController
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.runs.store import Run
from warpsmith.targets.target import find_target

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.fake_llm import ScriptedServer

CANDIDATES, LINEAGES = 2000, 4
WARPSMITH = [sys.executable, "-m", "warpsmith"]


def build(folder: Path) -> None:
    target = find_target("kda_decode")
    with (
        Evaluator(target, Options(GPUS["gb300"])) as evaluator,
        Run.open_or_create(folder, target, "gb300", "estimated") as run,
    ):
        controller, shipped = RunController(run, evaluator, Mock(), 0), target.candidate()
        start = controller.submit(shipped, None, "start", "The kernel to start from", full=True)
        controller.time_baselines()
        heads, lines = [start] * LINEAGES, shipped.kernel.split("\n")
        for number in range(1, CANDIDATES):
            at, parent = number * 37 % len(lines), heads[number % LINEAGES]
            kernel = "\n".join([*lines[:at], f"edit_{number} = cute.arch.sync_threads", *lines[at:]])
            entry = run.add(replace(shipped, kernel=kernel), parent, "a model", f"Edit {number}", f"a{number // 5}")
            run.record("spent", steps=3, seconds=0, tokens=0, dollars=0)
            for tier in ("quick", "full")[: 1 + (number % 10 == 0)]:
                controller.keep(entry, start.verdicts[tier], approach=start.approach, length=start.length + 5)
            heads[number % LINEAGES] = entry if number % 5 == 0 else parent


def timed(what: str, *arguments: str) -> None:
    began = time.perf_counter()
    subprocess.run([*WARPSMITH, *arguments], check=True, stdout=subprocess.DEVNULL)
    print(f"{what:28} {time.perf_counter() - began:.1f} s", flush=True)


def main(folder: Path) -> None:
    if not folder.exists():
        build(folder)
    resume = ["optimize", "kda_decode", "--run-dir", str(folder), "--gpu", "gb300", "--estimate", "--trials", "0"]
    os.environ["OPENAI_API_KEY"] = "dummy"
    with ScriptedServer() as model:
        timed("resume, to its end", *resume, "--model", "scripted", "--base-url", model.url, "--max-steps", "0")
    timed("review, in the terminal", "review", str(folder))
    began = time.perf_counter()
    with subprocess.Popen([*WARPSMITH, "review", str(folder), "--web", "--json"], stdout=subprocess.PIPE) as server:
        assert server.stdout
        url, direct = (
            json.loads(server.stdout.readline())["url"],
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )
        page = direct.open(url).read() + direct.open(f"{url}candidates/best").read()
        print(f"{'review, the page is served':28} {time.perf_counter() - began:.1f} s, {len(page) / 1e6:.1f} MB")
        server.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(scratch, "run"))
