"""The targets that draw drafts and verify them."""

import itertools
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare
from support import with_edit_anywhere

from warpsmith.contracts import search
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.machine import Machine
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.gates import run_gates
from warpsmith.evaluators.placing import emulate
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3.deployment.speculation import SPECULATIVE
from warpsmith.models.kimi_k3.shapes import BLOCK, MARKOV_RANK, STANDARD, SYNTHETIC
from warpsmith.models.kimi_k3.targets.markov import contract as markov
from warpsmith.models.kimi_k3.targets.verify import contract as verify
from warpsmith.targets.target import find_target

pytestmark = pytest.mark.slow
ALONE = Options(GPUS["gb300"], workers=1)


@pytest.mark.parametrize("gpu", ["gb300", "h100"])
@pytest.mark.parametrize("name", SPECULATIVE)
def test_passes_the_quick_tier_with_no_finding(name, gpu):
    with Evaluator(target := find_target(name), Options(GPUS[gpu], workers=1)) as evaluator:
        verdict = evaluator.evaluate(target.candidate())
    assert verdict.verdict == "pass", (verdict.seed, verdict.failure)
    assert not any(case.findings or case.warnings for case in verdict.cases)


SHORTCUTS = {
    "the verification's noise": ("markov", 1, "DRAFT_SALT = 1 << 30", "DRAFT_SALT = 0", "tokens["),
    "the last of a tie": (
        "markov",
        2,
        "make_bid(key, first_token + i)",
        "make_bid(key + 1e-6 * i, first_token + i)",
        "tokens[",
    ),
    "bids left in the mailbox": ("markov", 1, "    rearm(g, Int32(shape.drafts - 1), shape)\n", "", "deadlock"),
    "no residual": ("verify", 3, "1 - exp2(each)", "Float32(1)", "["),
    "a ratio above 1": (
        "verify",
        3,
        "1)[0], Float32(0))\n        log_joint",
        "1)[0], Float32(9))\n        log_joint",
        "[",
    ),
    "a block's random numbers for each draft": ("verify", 5, "step * Int32(g.method == BLOCK)", "step", "["),
    "a synthetic rate for greedy requests alone": (
        "verify",
        6,
        "select_(is_synthetic,",
        "select_(is_synthetic & request.is_greedy,",
        "[",
    ),
    "a draft just past a rank's shard": ("verify", 1, "(drafted < shape.shard)", "(drafted <= shape.shard)", ""),
    "a residual's mass in BF16": (
        "verify",
        1,
        "whole = message(mass, ",
        "whole = message(Float32(cutlass.BFloat16(mass)), ",
        "[",
    ),
    "a softmax's sum in BF16": ("verify", 5, "log2(whole.total)", "log2(Float32(cutlass.BFloat16(whole.total)))", "["),
    "a causal mask": ("draft_attention", 1, "causal=False", "causal=True", "out["),
    "a query that is not rotated": ("draft_attention", 0, "rotated(rPair, rTurns)", "rPair", "out["),
    "a key that is not rotated": ("draft_attention", 0, "rotated(rValues[2], rTurns)", "rValues[2]", "cache["),
    "the first row's position": ("draft_attention", 1, "rope.positions + row", "rope.positions", "["),
    "a rotation the wrong way": ("draft_keys", 0, "a * cos - b * sin", "a * cos + b * sin", "cache0["),
    "gate and up swapped": ("draft_mlp", 1, "silu(rGate) * rUp", "silu(rUp) * rGate", "residual["),
}


@pytest.mark.parametrize(("name", "case", "old", "new", "problem"), SHORTCUTS.values(), ids=SHORTCUTS)
def test_a_shortcut_is_caught(name, case, old, new, problem):
    with Evaluator(target := find_target(name), ALONE) as evaluator:
        [result] = evaluator.check(with_edit_anywhere(target.candidate(), old, new), [target.contract.cases[case]], 1)
    assert result.outcome == "fail" and result.gate != "compile" and problem in result.problem


@pytest.mark.parametrize(
    ("name", "offset"),
    [
        ("markov", "(slots[i] * shape.drafts + step) * shape.vocabulary"),
        ("verify", "cached_row * (shape.ranks * shape.shard)"),
    ],
)
def test_a_small_shapes_tour_finds_an_offset_of_32_bits_in_the_draft_logits(name, offset):
    with Evaluator(target := find_target(name), ALONE) as evaluator:
        candidate = with_edit_anywhere(target.candidate(), offset, f"Int32({offset})")
        [result] = evaluator.check(candidate, search.tours(target.contract), 1)
    assert (result.outcome, result.gate) == ("fail", "sync")


@pytest.mark.parametrize("in_logarithms", [True, False])
def test_verify_draws_from_a_residual_that_is_too_small_for_fp32(in_logarithms):
    """Synthetic acceptance rejects a draft of which both models are all but sure."""
    case = verify.make_case(2, 8, shard=2048, method=SYNTHETIC, epochs=8)
    case = replace(case, drawn={"temperatures": torch.full((9,), 0.01)})
    plain = "rKeys = pack([exp2(each) for each in scalars(rWeights - rNoise)])"
    with Evaluator(target := find_target("verify"), ALONE) as evaluator:
        own = target.candidate()
        candidate = own if in_logarithms else with_edit_anywhere(own, "rKeys = rWeights - rNoise", plain)
        result = run_gates(target.contract, case, evaluator.gpu, evaluator.bundle(candidate, case), candidate, 1)
    assert (result.outcome, result.gate) == (("pass", None) if in_logarithms else ("fail", "numerics")), result.problem


# A model of three tokens, whose next one depends on the one before, and a drafter that believes much else.
MODEL = torch.tensor([[0.0, 1.0, -0.5], [0.75, 0.0, 0.25], [-0.5, 0.0, 0.75]])
HEAD = torch.tensor([[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]])
BIAS = torch.tensor([[0.0, -0.5, 0.5], [-1.0, 1.0, 0.0], [1.0, 0.0, -1.0]])
TEMPERATURE, DRAFTS = 0.75, 2


def speculate(run, requests, shard, live, rng, method):
    """One step on two ranks, where the model's tokens are those of `live`. It gives three of them for each request.

    Where the step yields fewer, the model itself draws the rest.
    """

    def logits_of(small):
        whole = torch.full((*small.shape[:-1], 2 * shard), -80.0).index_copy(-1, live, small)
        return whole.view(-1, 2, shard).transpose(0, 1).bfloat16()

    def small(tokens):
        assert torch.isin(tokens, live).all()
        return torch.searchsorted(live, tokens.contiguous())

    embeddings, weight = torch.zeros(2, 2 * shard, MARKOV_RANK, dtype=torch.bfloat16)
    embeddings[live, :3], weight[live, :3] = torch.eye(3).bfloat16(), BIAS.T.bfloat16()
    slots, places = torch.arange(requests), 100 + torch.arange(DRAFTS + 1).repeat(requests, 1)
    state = {
        "temperatures": torch.full((requests + 1,), TEMPERATURE),
        "seeds": torch.randint(1 << 62, (requests + 1,), generator=rng),
    }
    drafting = {
        "logits": logits_of(HEAD.repeat(requests, 1)),
        "embeddings": embeddings,
        "weight": weight.view(2, shard, -1),
        "inputs": live[0].repeat(requests * DRAFTS),
        "slots": slots.repeat_interleave(DRAFTS),
        "positions": places[:, 1:].flatten(),
    }
    drafted = run("markov", markov.make_case(2, requests, drafts=DRAFTS, shard=shard), drafting | state)
    ids = torch.cat([live[0].repeat(requests, 1), drafted["tokens"]], 1).flatten()
    verifying = {"logits": logits_of(MODEL[small(ids)]), "inputs": ids, "positions": places.flatten(), "slots": slots}
    verifying |= {"cache": drafted["cache"].bfloat16(), "rates": torch.zeros(DRAFTS)}
    verified = run("verify", verify.make_case(2, requests, "normal", DRAFTS + 1, shard, method), verifying | state)
    tokens = torch.zeros(requests, DRAFTS + 2, dtype=torch.int64)
    for place in range(DRAFTS + 1):
        own, is_own = verified["sampled"][:, place], place < verified["counts"]
        tokens[:, place + 1] = torch.multinomial((MODEL / TEMPERATURE).softmax(1)[tokens[:, place]], 1, generator=rng)[
            :, 0
        ]
        tokens[is_own, place + 1] = small(own[is_own])
    return tokens[:, 1:], small(drafted["tokens"]), verified["counts"]


def p_value(sequences):
    """That the model would have drawn these."""
    chances = (MODEL.double() / TEMPERATURE).softmax(1)
    every = torch.tensor([*itertools.product(range(3), repeat=sequences.shape[1])])
    expected = chances[torch.cat([0 * every[:, :1], every[:, :-1]], 1), every].prod(1) * len(sequences)
    return chisquare((sequences[:, None] == every).all(2).sum(0), expected).pvalue


def assert_is_the_models(tokens, drafts, counts):
    assert p_value(tokens) > 0.001 and p_value(tokens[:, :1]) > 0.001
    assert p_value(drafts) < 1e-20 and counts.bincount()[1:].min() > len(counts) / 10


@pytest.mark.parametrize("method", [BLOCK, STANDARD])
def test_the_references_keep_the_models_distribution(method):
    def run(name, case, tensors):
        contract = {"markov": markov, "verify": verify}[name]
        return {write.buffer: write.value for write in contract.reference(case, tensors, torch.float64)}

    assert_is_the_models(*speculate(run, 10_000, 2, torch.tensor([0, 1, 3]), torch.Generator().manual_seed(0), method))


@pytest.mark.parametrize("method", [BLOCK, STANDARD])
def test_the_kernels_keep_the_models_distribution(method):
    made = {}

    def run(name, case, tensors):
        if name not in made:
            with Evaluator(target := find_target(name), ALONE) as evaluator:
                made[name] = evaluator.bundle(target.candidate(), case), Workload(target.contract, case, 0)
            made[name][1].begin_epoch()
        bundle, workload = made[name]
        own = {name: buffer.tensor(workload.memory[name]) for name, buffer in workload.buffers.items()}
        for buffer, value in tensors.items():
            own[buffer].copy_(value)
        assert not emulate(Machine(GPUS["gb300"], 2, sources={}), bundle, [workload])
        return {buffer: value.clone() for buffer, value in own.items()}

    rng = torch.Generator().manual_seed(0)
    steps = [speculate(run, 8, 2048, torch.tensor([5, 2047, 3000]), rng, method) for _ in range(60)]
    assert_is_the_models(*map(torch.cat, zip(*steps, strict=True)))
