"""Runs the user's scorer on the replies of a run, once its timing is over."""

import json
import subprocess
from collections.abc import Sequence

from warpsmith.errors import InputError
from warpsmith.serving.ab.results import Request
from warpsmith.serving.ab.traffic import Task

_SECONDS = 600


def score(command: str, tasks: Sequence[Task], requests: Sequence[Request]) -> None:
    """It reads the prompt's line with "output" added, and exits with 0 or 1. A failed request does not pass."""

    def passes(request: Request) -> bool:
        given = json.dumps(tasks[request.task].record | {"output": request.text})
        try:
            done = subprocess.run(
                command, shell=True, input=given, capture_output=True, text=True, errors="replace", timeout=_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"the scorer took more than {_SECONDS} s on prompt {request.task + 1}") from None
        # Python exits with 1 on an uncaught exception too, which would read as a wrong answer.
        if done.returncode not in (0, 1) or (done.returncode and "Traceback (most recent call last)" in done.stderr):
            last = done.stderr.strip().rsplit("\n", 1)[-1][:300]
            raise InputError(f"the scorer broke on prompt {request.task + 1}, with status {done.returncode}: {last}")
        return not done.returncode

    scored = [request for request in requests if not request.probe]
    verdicts = [not request.error and passes(request) for request in scored]
    for request, passed in zip(scored, verdicts, strict=True):
        request.passed = passed
