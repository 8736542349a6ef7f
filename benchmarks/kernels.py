"""The table of docs/kernels.md: ours, upstream's and the floor, all estimated for GB300 by one model."""

import argparse
from functools import cache, partial

from scenes import Scene, experts, one_rank, ranks, targets
from scenes.stage import GPU, Compilers, trace

from warpsmith.contracts import Case
from warpsmith.errors import unknown
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.feedback import format_baseline
from warpsmith.evaluators.timing.estimate import counts, time_shares
from warpsmith.evaluators.verdict import Counts
from warpsmith.models.kimi_k3.shapes import KDA_LAYERS, MLA_LAYERS
from warpsmith.targets.target import Target, find_target

CASES = {
    "attn_res": ("1x4-add", "8x4-add", "64x4-add"),
    "kda_decode": ("tp8-1x1", "tp16-1x8", "tp8-64x1"),
    "projection": ("kda-tp8-1", "kda-tp8-8", "kda-tp8-64"),
    "mla_decode": ("tp8-1x1-8192", "tp16-1x8-32768", "tp8-64x1-2048"),
    **dict.fromkeys(("oproj_allreduce", "moe_front", "moe_experts", "moe_tail"), ("tp8-1", "tp8-8", "tp8-64")),
    **dict.fromkeys(("kda_layer", "mla_layer"), ("tp16-1x8",)),
}
ROWS = (1, 8, 64)
# Where upstream's kernel does not take the contract's buffers, a scene gives it the same work.
SCENES: dict[tuple[str, str], Scene] = {
    ("projection", "kda-tp8-64"): partial(one_rank.projection, rows=64, n=6288, cluster=True),
    **{("moe_experts", f"tp8-{rows}"): partial(experts.our_case, rows=rows) for rows in ROWS},
    ("moe_tail", "tp8-1"): partial(ranks.moe_tail, rows=1, epochs=1),
    **{("moe_tail", f"tp8-{rows}"): partial(ranks.experts_and_tail, rows=rows) for rows in ROWS[1:]},
}
# Here upstream's experts do part of its tail's work. The tail's figures are what it adds to the plain experts'.
DEDUCTED = {("moe_tail", f"tp8-{rows}"): SCENES["moe_experts", f"tp8-{rows}"] for rows in ROWS[1:]}


def cell(found: Counts) -> str:
    return f"{found.launches}, {found.hbm_bytes / 1e6:.1f}, {found.round_trips}, {found.hops}"


def chosen_targets() -> list[str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="print only the rows of these")
    names = parser.parse_args().targets
    for name in names:
        if name not in CASES:
            parser.error(unknown("target", name, CASES))
    return [name for name in CASES if name in names or not names]


def main() -> None:
    names, compilers, times = chosen_targets(), Compilers(), {}

    @cache
    def figures(scene: Scene) -> tuple[float, Counts]:
        launches = trace(compilers, scene)
        return time_shares(GPU, launches).total(), counts(GPU, launches)

    def upstream_figures(target: Target, case: Case) -> tuple[float, Counts] | None:
        key, upstream = (target.name, case.name), target.upstream()
        if upstream and upstream.serves(case):
            return figures(partial(targets.play, name=target.name, case=case, upstream=True))
        if key in DEDUCTED:
            (us, found), (less_us, less) = figures(SCENES[key]), figures(DEDUCTED[key])
            return us - less_us, Counts(**{name: value - getattr(less, name) for name, value in found})
        return figures(SCENES[key]) if key in SCENES else None

    for name in names:
        with Evaluator(target := find_target(name), Options(GPU)) as evaluator:
            cases = [case for each in CASES[name] for case in target.contract.cases if case.name == each]
            results = evaluator.check_each(target.candidate(), cases, seed=0)
        for case, result in zip(cases, results, strict=True):
            assert result.timing and result.profile, result.problem
            timing = times[name] = result.timing
            if theirs := upstream_figures(target, case):
                timing.baselines["upstream"] = theirs[0]
            row = [f"`{name}`", case.name, f"{timing.us:.2f}", format_baseline(timing, "upstream")]
            row += [f"{timing.floor_us:.2f}", cell(result.profile.counts), cell(theirs[1]) if theirs else ""]
            print("|", " | ".join(row), "|", flush=True)
    compilers.close()
    if {"kda_layer", "mla_layer"} <= times.keys():
        step_us = KDA_LAYERS * times["kda_layer"].us + MLA_LAYERS * times["mla_layer"].us
        print(f"{KDA_LAYERS} KDA layers and {MLA_LAYERS} MLA layers: {step_us / 1e3:.2f} ms")


if __name__ == "__main__":
    main()
