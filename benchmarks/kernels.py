"""The table of docs/kernels.md: ours, upstream's and the floor, all estimated for GB300 by one model."""

from functools import partial

from scenes import Scene, experts, one_rank, ranks, targets
from scenes.stage import GPU, Compilers, trace

from warpsmith.evaluators.decode_step import KDA_LAYERS, MLA_LAYERS
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.feedback import format_baseline
from warpsmith.evaluators.timing.estimate import counts, time_shares
from warpsmith.evaluators.verdict import Counts
from warpsmith.kernels.target import find_target

CASES = {
    "attn_res": ("1x4-add", "8x4-add", "64x4-add"),
    "kda_decode": ("tp8-1x1", "tp16-1x8", "tp8-64x1"),
    "projection": ("kda-tp8-1", "kda-tp8-8", "kda-tp8-64"),
    "mla_decode": ("tp8-1x1-8192", "tp16-1x8-32768", "tp8-64x1-2048"),
    **dict.fromkeys(("oproj_allreduce", "moe_front", "moe_experts", "moe_tail"), ("tp8-1", "tp8-8", "tp8-64")),
    **dict.fromkeys(("kda_layer", "mla_layer"), ("tp16-1x8",)),
}
# Where upstream's kernel does not take the contract's buffers, a scene gives it the same work.
SCENES: dict[tuple[str, str], Scene] = {
    ("projection", "kda-tp8-64"): partial(one_rank.projection, rows=64, n=6288, cluster=True),
    ("moe_experts", "tp8-1"): partial(experts.routed, rows=1, blocks=136, epochs=1),
    ("moe_tail", "tp8-1"): partial(ranks.moe_tail, rows=1, epochs=1),
}


def cell(found: Counts) -> str:
    return f"{found.launches}, {found.hbm_bytes / 1e6:.1f}, {found.round_trips}, {found.hops}"


def main() -> None:
    compilers, times = Compilers(), {}
    for name, chosen in CASES.items():
        with Evaluator(target := find_target(name), Options(GPU)) as evaluator:
            cases = [case for each in chosen for case in target.contract.cases if case.name == each]
            results = evaluator.check_each(target.candidate(), cases, seed=0)
        for case, result in zip(cases, results, strict=True):
            assert result.timing and result.profile, result.problem
            theirs, upstream = "", target.upstream()
            served = partial(targets.play, name=name, case=case, upstream=True)
            if scene := served if upstream and upstream.serves(case) else SCENES.get((name, case.name)):
                launches = trace(compilers, scene)
                result.timing.baselines["upstream"] = time_shares(GPU, launches).total()
                theirs = cell(counts(GPU, launches))
            timing = times[name] = result.timing
            row = [f"`{name}`", case.name, f"{timing.us:.2f}", format_baseline(timing, "upstream")]
            print(
                "|", " | ".join([*row, f"{timing.floor_us:.2f}", cell(result.profile.counts), theirs]), "|", flush=True
            )
    compilers.close()
    step_us = KDA_LAYERS * times["kda_layer"].us + MLA_LAYERS * times["mla_layer"].us
    print(f"{KDA_LAYERS} KDA layers and {MLA_LAYERS} MLA layers: {step_us / 1e3:.2f} ms")


if __name__ == "__main__":
    main()
