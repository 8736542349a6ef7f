"""vLLM's published test, with a wheel against `latency_specialized`: first the wheel's kit, and then the comparison."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from warpsmith.device.jobs import TORCHRUN
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.evaluators.measure import present_card
from warpsmith.export import kit
from warpsmith.export.runtime.manifest import Export
from warpsmith.hardware import gpu_for_card
from warpsmith.locks import held
from warpsmith.serving.ab.bench import find_vllm
from warpsmith.serving.ab.facts import SPECULATIVE
from warpsmith.serving.ab.launcher import Command
from warpsmith.serving.ab.options import PRESETS, LoadOptions, ServerOptions
from warpsmith.serving.compare import Outcome, compare
from warpsmith.serving.nodes import Nodes
from warpsmith.targets import upstream
from warpsmith.targets.registry import default_model

DRAFTS = PRESETS["headline"].drafts or 0


@dataclass(frozen=True)
class Cluster:
    card: Mapping[str, Any]
    nodes: Nodes
    vllm: Path

    @classmethod
    def found(cls, tp: int, launcher: str | None, head: str | None) -> "Cluster":
        """Raises InputError for whatever is missing, before any time is spent."""
        if problem := upstream.problem():
            raise InputError(problem)
        if not (card := present_card()):
            raise InputError("this machine has no usable GPU. Run this on the first of the nodes that are to serve")
        return cls(card, Nodes.holding(tp, card["count"], launcher, head), find_vllm())

    @property
    def gpu(self) -> str:
        return gpu_for_card(self.card).name


def opened(wheel: Path, tp: int | None) -> Export:
    """If it is made for the test."""
    export = Export.from_wheel(wheel)
    deployment = export.manifest.deployment
    if deployment.drafts != DRAFTS or DRAFTS + 1 not in deployment.rows:
        raise InputError(f"{wheel} does not serve this test: export with --drafts {DRAFTS}, and {DRAFTS + 1} in --rows")
    if tp not in (None, deployment.tp):
        raise InputError(f"{wheel} is for TP{deployment.tp}, not TP{tp}")
    return export


def check(export: Export, cluster: Cluster, out: Path, progress: Callable[[int, int], None]) -> int:
    """Runs its kit, and returns the number of cases."""
    kit.require_fit(export, cluster.card)
    try:
        with held(out), _ranks_started_on(cluster.nodes):
            return kit.run_kit(export, out / "kit", cluster.card, progress)
    except (GateFailure, ToolFault) as error:
        raise type(error)(
            f"{error}\nNo server was started. The kit's results are in {out / 'kit' / kit.RESULTS}"
        ) from None


def measure(
    wheel: Path,
    cluster: Cluster,
    out: Path,
    vllm_arguments: Sequence[str],
    server: ServerOptions,
    repeats: int,
    on_status: Callable[[str], None],
) -> Outcome:
    """`vllm_arguments` begin with the model. vLLM's environment stays as it is: the wheel goes on its path."""
    export, (model, *own) = Export.from_wheel(wheel), vllm_arguments
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := out.resolve() / f"wheel-{export.id[:12]}")
    usual = ["-tp", str(export.manifest.deployment.tp), "--kv-cache-dtype", "fp8", "--host", server.host]
    line = cluster.nodes.serve_line([str(cluster.vllm), "serve", model, *usual, *own], site, site / "node.sh")
    line = _with_drawn_drafts(Command(line)).line
    trusting = [each for each in own if each == "--trust-remote-code"]  # its tokenizer needs that too
    server = replace(server, serve=line, bench_arguments=(*trusting, *server.bench_arguments), strict_plugin=True)
    sides, load = ("latency_specialized", "ours"), LoadOptions(preset="headline")
    return compare(*sides, out=out, load=load, server=server, repeats=repeats, on_status=on_status)


def _with_drawn_drafts(command: Command) -> Command:
    """As `warpsmith step` has them. vLLM's default is greedy drafts, which leave both sides' fused samplers out."""
    drafter = command.json_flag(*SPECULATIVE) or dict(default_model().speculative_config)
    return command.merged({"draft_sample_method": "probabilistic"} | drafter, *SPECULATIVE)


@contextlib.contextmanager
def _ranks_started_on(nodes: Nodes) -> Iterator[None]:
    """Unless the user has a command for that."""
    with contextlib.ExitStack() as stack:
        if nodes.count > 1 and not os.environ.get(TORCHRUN):
            os.environ[TORCHRUN] = nodes.torchrun()
            stack.callback(os.environ.pop, TORCHRUN)
        yield
