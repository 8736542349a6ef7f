"""What a user may choose about the evaluator. It imports little, since every command loads it."""

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from warpsmith.errors import NEEDS_LINUX, InputError
from warpsmith.hardware import GPUS, gpu_named

if TYPE_CHECKING:
    from warpsmith.evaluators.evaluator import Options


@dataclass(frozen=True)
class EvaluatorOptions:
    gpu: str | None = None
    """None takes the GPU that is present, else gb300."""
    estimate: bool = False
    """Estimate times even if that GPU is present."""
    compile_seconds: float = 60
    allow_unsandboxed: bool = False
    accept_unknown: bool = False
    ray: str | None = None
    """The address of a cluster to do the work on."""

    def resolve(self) -> "Options":
        """Looks at the machine, or the cluster, to settle which GPU is meant and whether times are measured."""
        chosen = gpu_named(self.gpu) if self.gpu is not None else None
        if sys.platform != "linux":
            raise InputError(NEEDS_LINUX)

        from warpsmith.bundle.compiler import Limits
        from warpsmith.device.jobs import find_sanitizer
        from warpsmith.evaluators.evaluator import Options
        from warpsmith.evaluators.measure import present_gpu
        from warpsmith.evaluators.timing import calibration

        fleet: dict[str, Any] = {}
        if self.ray:
            from warpsmith.evaluators.fleet import connect

            cluster = connect(self.ray)
            fleet, present_gpu = {"ray": self.ray, "workers": cluster.cpus}, cluster.gpu
        present = None if chosen and self.estimate else present_gpu()
        if chosen and present and chosen != present and chosen.arch == present.arch:
            print(f"The GPU here is a {present.name}, so times on a {chosen.name} are estimated.", file=sys.stderr)
        chosen = present if present and chosen in (None, present) else chosen or GPUS["gb300"]
        measure = chosen == present and not self.estimate
        chosen = chosen if measure else replace(chosen, card="")  # an estimate is the same on any machine
        if self.accept_unknown and not (measure and (self.ray or find_sanitizer())):
            card = f"a {chosen.name} in this machine, and no --estimate"
            raise InputError(f"--accept-unknown needs {'compute-sanitizer on the PATH' if measure else card}")
        if (path := calibration.path_of(chosen)).exists():
            print(f"Estimates use the constants in {path}.", file=sys.stderr)
        limits = Limits(seconds=self.compile_seconds)
        return Options(
            calibration.calibrated(chosen), measure, self.allow_unsandboxed, limits, self.accept_unknown, **fleet
        )
