"""Prints the study's table: each run's best kernel against the public ones, or else against the floor.

python benchmarks/search_study/table.py FOLDER [NAME...]
"""

import math
import statistics
import sys
from pathlib import Path

from warpsmith.errors import ToolFault
from warpsmith.evaluators.cache import Cache
from warpsmith.evaluators.timing.estimate import estimate
from warpsmith.evaluators.timing.recipes import Recipe, Recorder
from warpsmith.evaluators.verdict import Timing
from warpsmith.files import cache_folder
from warpsmith.hardware import GPUS
from warpsmith.runs.store import Run
from warpsmith.targets.upstream import vllm_python

HERE, GPU = Path(__file__).parent, GPUS["gb300"]
PUBLIC: dict[str, list[tuple[str, ...]]] = {
    "norm": [("flashinfer_norm",), ("quack_norm",)],
    "rope": [("quack_rope",)],
    "recurrent": [("flashinfer_recurrent",)],
    "attention": [("flashinfer_attention", splits) for splits in ("auto", "1", "2")],
    "gemm": [("flashinfer_gemm", kernel) for kernel in ("direct", "warp_splitk", "sm100_splitk")],
}


def yardstick(name: str, timing: Timing, recorder: Recorder) -> float:
    """The fastest public kernel that takes this case. Where there are none, 1.5 times the floor and one launch."""
    if name not in PUBLIC:
        return 1.5 * timing.floor_us + GPU.boundary_us
    times = []
    for function, *more in PUBLIC[name]:
        recipe = Recipe("search_study.public", function, (*map(int, timing.case.split("x")), *more))
        try:
            times.append(estimate(GPU, recorder.tape(recipe)).us)
            print(f"{function}{recipe.arguments}: {times[-1]:.2f} us", file=sys.stderr)
        except ToolFault as error:
            print(f"{function}{recipe.arguments} does not run: {str(error)[-600:]}", file=sys.stderr)
    return min(times, default=math.nan)


def main(folder: Path, names: list[str]) -> None:
    python = vllm_python() or sys.exit("this needs vLLM's environment: make .venv-vllm/installed")
    recorder = Recorder(python, GPU, Cache(cache_folder()), HERE.parent, [HERE / "public.py"])
    print("| Problem | Evaluations | Cases | First | Best | Yardstick | Ratio |\n" + "|---" * 7 + "|")
    for name in names or sorted(each.stem for each in folder.glob("*.run")):
        with Run(folder / f"{name}.run", writable=False) as run:
            assert run.first
            first, best = (each.verdicts["full"].timings for each in (run.first, run.require_best()))
        theirs = [yardstick(name, timing, recorder) for timing in best]
        ratio = statistics.geometric_mean(t.us / us for t, us in zip(best, theirs, strict=True) if not math.isnan(us))
        used = sum(
            each in ("evaluate", "experiment", "tune") for each in (folder / f"{name}.calls").read_text().split()
        )
        times = (
            ", ".join(f"{us:.2f}" for us in each) for each in ([t.us for t in first], [t.us for t in best], theirs)
        )
        print(
            f"| {name} | {used} | {', '.join(t.case for t in best)} | {' | '.join(times)} | {ratio:.2f} |", flush=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
