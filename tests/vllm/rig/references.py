"""python -m rig.references TARGET: vLLM's kernels play the candidate, and our numerical gate judges them."""

import sys

from vllm.models.kimi_k3.nvidia.ops import attn_res

from rig import triton_kda
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.workload import Workload
from warpsmith.models.kimi_k3.model import MODEL
from warpsmith.models.kimi_k3.targets.attn_res import contract as attn_res_contract
from warpsmith.models.kimi_k3.targets.kda_decode import contract as kda_contract


def run_attn_res(dims, t):
    delta, weight = t["delta"] if dims["has_delta"] else None, t["output_weight"] if dims["output_norm"] else None
    where = dims["num_blocks"], dims["write_index"]
    t["out"].copy_(
        attn_res(t["prefix"], delta, t["blocks"], t["norm_weight"], t["qk_weight"], weight, *where, 1e-5, 1e-5)
    )


def run_kda(dims, t):
    width, verifies = 128 * dims["heads"], dims["tokens"] > 1
    qkv, z, f_a, b = t["projected"].split([3 * width, width, 128, dims["heads"]], 1)
    slots = t["slots"].clamp(min=0)  # vLLM pads with slot 0 only
    out = triton_kda.step(
        qkv,
        t["conv_weight"],
        t["conv_state"].mT,
        f_a,
        b,
        t["a_log"],
        t["dt_bias"],
        slots if verifies else slots[:, 0],
        t["state"],
        z,
        t["norm_weight"],
        t["w_fb"],
        t["accepted"] if verifies else None,
    )
    # vLLM's composed path leaves a padding row's output undefined.
    t["out"].copy_(out.view(t["out"].shape).where(t["slots"].flatten()[:, None, None] > 0, 0))


FORMS = [(0, "first"), (4, "add"), (3, "write"), (1, "fresh"), (8, "final")]
SHAPES = [(1, 1, "normal"), (3, 1, "slow"), (8, 1, "mixed"), (2, 4, "normal"), (1, 8, "outliers"), (4, 2, "mixed")]
RUNS = {
    "attn_res": (run_attn_res, [attn_res_contract.make_case(8, *form, "mixed", pad=2) for form in FORMS]),
    "kda_decode": (run_kda, [kda_contract.make_case(2, *shape, pad=5) for shape in SHAPES]),
}
run, cases = RUNS[sys.argv[1]]
problems = []
for case in cases:
    workload = Workload(Contract(MODEL.target_folders[sys.argv[1]] / "contract.py"), case, seed=1)
    workload.begin_epoch()
    run(case.dims, {name: buffer.view(workload.memory[name]) for name, buffer in workload.buffers.items()})
    problems.append((result := workload.judge()).problem)
    print(case.name, result.problem or f"agrees, at {result.worst:.0%} of the bound")
sys.exit(any(problems))
