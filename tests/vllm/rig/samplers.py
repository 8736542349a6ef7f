"""python -m rig.samplers TARGET: vLLM's Triton samplers play the candidate, and our numerical gate judges them."""

import sys
from types import SimpleNamespace

import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from rig import drafting  # noqa: F401
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.workload import Workload
from warpsmith.models.kimi_k3.model import MODEL
from warpsmith.models.kimi_k3.shapes import BLOCK, STANDARD, SYNTHETIC
from warpsmith.models.kimi_k3.targets.markov import contract as markov
from warpsmith.models.kimi_k3.targets.verify import contract as verify


def run_markov(case, t):
    drafts = case.dims["drafts"]
    logits, before = t["logits"].transpose(0, 1).flatten(1), t["inputs"][::drafts].long()
    for step in range(drafts):
        bias = (t["embeddings"][before].float() @ t["weight"].flatten(0, 1).float().T).bfloat16()
        rows = (each[step::drafts].contiguous() for each in (logits, t["slots"], t["positions"]))
        own, slots, positions = rows
        options = {"logits_cache": t["cache"], "logits_cache_col": torch.tensor(step, dtype=torch.int32), "bias": bias}
        state = t["temperatures"], t["seeds"]
        before = gumbel_sample(own, slots, *state, positions - 1, apply_temperature=True, is_drafting=True, **options)
        t["tokens"][:, step] = before


def run_verify(case, t):
    dims, method = case.dims, case.scalars["method"]
    tokens, rows = dims["tokens"], torch.arange(dims["rows"])
    slots, starts = t["slots"][rows // tokens], torch.arange(dims["requests"] + 1, dtype=torch.int32) * tokens
    temperatures = t["temperatures"][slots, None]
    logits = t["logits"].transpose(0, 1).flatten(1).float() / temperatures.where(temperatures > 0, 1)
    cache, places = SimpleNamespace(values=t["cache"], row_mapping=None), (t["slots"], slots, (rows % tokens).int())
    given = logits, cache, t["inputs"], starts, t["positions"], *places, t["temperatures"], t["seeds"], tokens - 1
    rates = t["rates"] if method == SYNTHETIC else None
    sampled, counts = rejection_sample(
        *given, synthetic_conditional_rates=rates, use_block_verification=method == BLOCK
    )
    t["sampled"].copy_(sampled * (torch.arange(tokens) < counts[:, None]))
    t["counts"].copy_(counts)
    t["rejected"].copy_(tokens - counts)


def cases_of(name):
    if name == "markov":
        return [markov.make_case(2, 4, family, 3, 512) for family in ("normal", "mixed", "mixed", "ties")]
    cases = []
    for method in (BLOCK, STANDARD, SYNTHETIC):
        cases += [verify.make_case(2, 8, each, 4, 2048, method) for each in ("normal", "mixed", "mixed", "ties")]
        cases[-2].drawn["inputs"] = torch.arange(32).where(torch.arange(32) % 7 > 0, -1)
    return cases


def main(name):
    contract, run = Contract(MODEL.folder / "targets" / name / "contract.py"), globals()[f"run_{name}"]
    for seed, case in enumerate(cases_of(name)):
        (workload := Workload(contract, case, seed)).begin_epoch()
        run(case, {name: buffer.tensor(workload.memory[name]) for name, buffer in workload.buffers.items()})
        for written in (each for each, buffer in workload.buffers.items() if buffer.kind in ("state", "output")):
            workload.copies(written)[1:] = workload.copies(written)[0]
        print(case.name, workload.judge().problem or "agrees")


if __name__ == "__main__":
    main(sys.argv[1])
