"""Kills a campaign 50 times at random moments. Goal: each time it resumes with no candidate lost or counted twice.

The model is the tests' scripted server, on loopback.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from warpsmith.runs.store import Run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import ROW_NORM
from support.fake_llm import ScriptedServer, edits

KILLS = 50


def asked_for(folder: Path) -> set[str]:
    """The reasons of the evaluations in every reply that reached a transcript."""
    lines = [line for file in folder.glob("attempts/*.jsonl") for line in file.read_text().split("\n")[:-1]]
    calls = [call for line in lines for call in json.loads(line).get("calls", ())]
    return {json.loads(call["arguments"])["reason"] for call in calls if call["name"] == "evaluate"}


def candidates(folder: Path) -> list[tuple[str, str]]:
    with Run(folder, writable=False) as run:
        found = [(entry.id, run.candidate(entry).content) for entry in run.listed()]
        judged = [(each["id"], each["summary"]["tier"]) for each in run.ledger.events("verdict")]
        ended = [each["id"] for each in run.ledger.events("attempt_ended")]
        assert len(run.ledger.events("candidate")) == len({content for _, content in found}), "a candidate is doubled"
        assert len(judged) == len(set(judged)) and len(ended) == len(set(ended)), "a verdict or an attempt is doubled"
        return found


def campaign(folder: Path, kills: int, rng: random.Random) -> int:
    """Returns how many candidates it made. Each kill falls a random time after a random number of further records."""
    ledger, known = folder / "ledger.jsonl", list[tuple[str, str]]()

    def records() -> int:
        return ledger.read_bytes().count(b"\n") if ledger.exists() else 0

    with ScriptedServer(afterwards=edits("import cutlass\n", "import cutlass\n_ = {}\n")) as server:
        command = [sys.executable, "-m", "warpsmith", "optimize", str(ROW_NORM), "--run-dir", str(folder), "--estimate"]
        command += [
            "--gpu",
            "gb300",
            "--model",
            "scripted",
            "--base-url",
            server.url,
            "--lineages",
            "2",
            "--trials",
            "0",
        ]
        environment = os.environ | {"OPENAI_API_KEY": "dummy", "NO_PROXY": "127.0.0.1"}
        for _ in range(kills):
            wanted = records() + rng.randint(1, 20)
            with subprocess.Popen(
                [*command, "--max-steps", "9999"], env=environment, stdout=subprocess.DEVNULL
            ) as process:
                while records() < wanted:
                    assert process.poll() is None, "it did not resume"
                    time.sleep(0.001)
                time.sleep(rng.choice([0, 0.01, 0.3]) * rng.random())
                process.kill()
            before, known = known, candidates(folder)
            assert known[: len(before)] == before, "a candidate is lost"
        subprocess.run([*command, "--max-steps", "0"], env=environment, stdout=subprocess.DEVNULL, check=True)
    assert candidates(folder)[: len(known)] == known, "a candidate is lost"
    with Run(folder, writable=False) as run:
        assert sorted(entry.reason for entry in run.listed()[1:]) == sorted(asked_for(folder)), "an edit is lost"
        assert all(entry.outcome == "pass" for entry in run.listed())
        subprocess.run(
            ["git", "-C", folder / "candidates.git", "fsck", "--no-dangling"], check=True, capture_output=True
        )
        return len(run.entries)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WARPSMITH_CACHE"] = f"{scratch}/cache"
        count = campaign(Path(scratch, "run"), KILLS, random.Random())
    print(f"{KILLS} kills, {count} candidates: none lost, none counted twice")
