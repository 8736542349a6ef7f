"""The table of docs/kernels.md: ours, upstream's and the floor, all estimated for GB300 by one model."""

import argparse

from warpsmith.errors import unknown
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.feedback import format_baseline
from warpsmith.hardware import GPUS
from warpsmith.targets.target import UPSTREAM, find_target

GPU = GPUS["gb300"]
CASES = {
    "attn_res": ("1x4-add", "8x4-add", "64x4-add"),
    "kda_decode": ("tp8-1x1", "tp16-1x8", "tp8-64x1"),
    "projection": ("kda-tp8-1", "kda-tp16-8", "kda-tp8-64"),
    "mla_decode": ("tp8-1x1-8192", "tp16-1x8-32768", "tp8-64x1-2048"),
    **dict.fromkeys(("oproj_allreduce", "moe_front", "moe_experts", "moe_tail"), ("tp8-1", "tp16-8", "tp8-64")),
    "moe_block": ("tp8-1", "tp16-8"),
    "kda_block": ("tp16-8",),
    "dense_up": ("tp8-1", "tp16-8", "tp8-64"),
    **dict.fromkeys(("kda_layer", "mla_layer"), ("tp16-1x8",)),
}


def chosen_targets() -> list[str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="print only the rows of these")
    names = parser.parse_args().targets
    for name in names:
        if name not in CASES:
            parser.error(unknown("target", name, CASES))
    return [name for name in CASES if name in names or not names]


def main() -> None:
    for target in map(find_target, chosen_targets()):
        cases = [case for each in CASES[target.name] for case in target.contract.cases if case.name == each]
        rivals = {name: each for name, each in target.baselines(GPU.arch).items() if name == UPSTREAM}
        with Evaluator(target, Options(GPU)) as evaluator:
            results = evaluator.check(target.candidate(), cases, 0, rivals)
        for result in results:
            timing = result.timing
            assert timing and result.profile, result.problem
            found = result.profile.counts
            times = f"{timing.us:.2f}", format_baseline(timing, UPSTREAM), f"{timing.floor_us:.2f}"
            counts = f"{found.launches}, {found.hbm_bytes / 1e6:.1f}, {found.round_trips}, {found.hops}"
            print("|", " | ".join((f"`{target.name}`", result.case, *times, counts)), "|", flush=True)


if __name__ == "__main__":
    main()
