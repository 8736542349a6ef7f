"""Saved results with times that a test chooses, and launch commands for the stand-in server."""

import json
import shlex
import sys
from pathlib import Path

import psutil

from warpsmith.serving.ab.results import Facts, Load, Request, Result, Run
from warpsmith.serving.ab.scrape import DraftCounts


def result(rates, users=1, name="side", drafts=0, length=1, **facts):
    """A run for each rate, in which every user decodes 1,001 tokens at it after half a second of prefill."""
    load = Load(name=f"headline-{users}", kind="fixed", concurrency=users, tasks=users, output_tokens=1001)
    accepted = [100 * min(1, max(0, length - 1 - i)) for i in range(drafts)]
    counts = DraftCounts(drafts=100, accepted=accepted, verified=[100] * drafts) if drafts else None
    runs = [
        Run(
            load=load.name,
            repeat=repeat,
            at="2026-12-26",
            counts=counts,
            requests=[
                Request(task=i, first_token=0.5, latency=0.5 + 1000 / rate, input_tokens=1, output_tokens=1001)
                for i in range(users)
            ],
        )
        for repeat, rate in enumerate(rates)
    ]
    return Result(name=name, origin=name, facts=Facts(drafts=drafts, **facts), loads=[load], runs=runs)


def save_pair(folder, baseline, candidate):
    baseline.save(folder / "baseline.json")
    candidate.save(folder / "candidate.json")
    return folder


def launch_line(diary, *more):
    program = Path(__file__).with_name("fake_server.py")
    return shlex.join(map(str, [sys.executable, program, "serve", "--diary", diary, *more]))


def starts(diary):
    """The arguments of each start. No server may be left."""
    lines = [json.loads(line) for line in diary.read_text().splitlines()]
    alive = [psutil.Process(line["pid"]) for line in lines if psutil.pid_exists(line["pid"])]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    return [line["argv"] for line in lines]


def flag(argv, name):
    return json.loads(argv[-argv[::-1].index(name)]) if name in argv else None
