"""Fixed loads, which `vllm bench serve` makes, and reading what it saves."""

import json
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warpsmith.errors import InputError
from warpsmith.serving.ab.client import CUT_SHORT
from warpsmith.serving.ab.endpoint import Endpoint, ServerFault
from warpsmith.serving.ab.results import Facts, Load, Request, Result, Run
from warpsmith.serving.ab.scrape import DraftCounts
from warpsmith.targets import upstream

_START_SECONDS = 180  # for its imports and its tokenizer


def find_vllm() -> Path:
    python = upstream.vllm_python()
    if found := shutil.which("vllm", path=str(python.parent)) if python else shutil.which("vllm"):
        return Path(found)
    raise InputError(
        f"a fixed load needs `vllm bench serve`: put vllm on the PATH, or name its Python in ${upstream.VARIABLE}. "
        "--preset agent, --trace and --prompts need no vLLM here"
    )


def play(endpoint: Endpoint, load: Load, repeat: int, salt: str, extra: tuple[str, ...] = ()) -> list[Request]:
    """`extra` are the user's own arguments for it, such as a tokenizer."""
    model, limit = endpoint.model, _START_SECONDS + endpoint.timeout_seconds * math.ceil(load.tasks / load.concurrency)
    flags = {
        "backend": "openai",
        "base-url": endpoint.root,
        "model": model.get("root") or model["id"],
        "served-model-name": model["id"],
        "dataset-name": "random",
        "random-input-len": load.input_tokens,
        "random-output-len": load.output_tokens,
        "random-range-ratio": 0,
        "num-prompts": load.tasks,
        "max-concurrency": load.concurrency,
        "seed": 1000 * load.seed + repeat,
        "temperature": load.temperature,
        "ready-check-timeout-sec": 0,
        "extra-body": endpoint.vllm_version and json.dumps({"cache_salt": salt}),
    }
    variables = {"OPENAI_API_KEY": endpoint.key, "VLLM_NO_USAGE_STATS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [str(find_vllm()), "bench", "serve", "--ignore-eos", "--disable-tqdm", "--save-result"]
        command += ["--save-detailed", "--result-dir", folder, "--result-filename", "result.json"]
        command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
        try:
            done = subprocess.run(
                [*command, *extra],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            return [Request(task=i, error=f"the run had not ended after {limit:g} s") for i in range(load.tasks)]
        if not (saved := Path(folder, "result.json")).exists():
            tail = "".join(f"\n  {line[:300]}" for line in done.stdout.strip().splitlines()[-3:])
            raise ServerFault(f"`vllm bench serve` failed; --bench-arg gives it arguments:{endpoint.redacted(tail)}")
        requests = _requests(json.loads(saved.read_text()), load.output_tokens or 0)
    for request in requests:
        slow = request.latency > endpoint.timeout_seconds and f"no whole reply in {endpoint.timeout_seconds:g} s"
        request.error = endpoint.redacted(request.error or slow or "")
    return requests


def as_result(saved: Mapping[str, Any], path: Path) -> Result:
    """Of a file that the user had `vllm bench serve` save."""
    if "ttfts" not in saved:
        raise InputError(f"{path} has no single requests, so prefill cannot be left out; bench with --save-detailed")
    try:
        requests, counts = _requests(saved, 0), None
        if drafts := saved.get("spec_decode_num_drafts"):
            accepted = [rate * drafts for rate in saved["spec_decode_per_position_acceptance_rates"]]
            counts = DraftCounts(drafts=drafts, accepted=accepted, verified=[drafts] * len(accepted))
        users = saved.get("max_concurrency") or len(requests)
        load = Load(name=f"bench-{users}", kind="fixed", concurrency=users, tasks=len(requests), temperature=None)
        return Result(
            name=saved.get("label") or path.stem,
            origin=str(path),
            loads=[load],
            held_seconds=saved["duration"],
            facts=Facts(model=saved.get("model_id"), drafts=len(counts.accepted) if counts else 0),
            runs=[Run(load=load.name, repeat=0, at=saved.get("date", ""), requests=requests, counts=counts)],
        )
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not a whole result of `vllm bench serve`: {error!r}") from None


def _requests(saved: Mapping[str, Any], expected_tokens: int) -> list[Request]:
    """The benchmark takes a stream that just stops for a success, so the lengths are checked here."""
    columns = (saved[name] for name in ("start_times", "ttfts", "itls", "input_lens", "output_lens", "errors"))
    origin, requests = min(saved["start_times"]), list[Request]()
    for start, first, gaps, sent, received, error in zip(*columns, strict=True):
        if error.strip():
            error = CUT_SHORT if first and "Traceback" in error else error.strip().splitlines()[-1][:300]
        elif received < max(1, expected_tokens):
            error = f"{CUT_SHORT}, or the server does not honour ignore_eos"
        requests.append(
            Request(
                task=len(requests),
                start=start - origin,
                first_token=first,
                latency=first + sum(gaps),
                input_tokens=sent,
                output_tokens=received,
                error=error,
            )
        )
    return requests
