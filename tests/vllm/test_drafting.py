"""DSpark on two ranks, with our kernels for its keys, its layers and its Markov steps, and to verify its drafts."""

import pytest
import torch
from conftest import HERE
from rig.models import K3_LAYERS, write_config, write_drafter
from test_stock_path import active

VOCABULARY, DRAFTS, DRAFT_LAYERS = 4096, 3, 2
SEAMS = ["verify", "draft_layers", "markov"]
PLAIN = [{"temperature": 0.7, "seed": 1, "max_tokens": 8}, {"temperature": 0, "max_tokens": 3}]
NOT_SERVED = [{"min_p": 0.5}, {"logprobs": 1}, {"presence_penalty": 1.0}]
BATCHES = [PLAIN, *([{"temperature": 1, "seed": 2, "max_tokens": 2, **options}] for options in [{}, *NOT_SERVED])]


@pytest.mark.parametrize(("target", "cases"), [("markov", 4), ("verify", 12)])
def test_vllms_samplers_draw_what_the_reference_does(bench, target, cases):
    done = bench.module(HERE.parents[1], "rig.samplers", target)
    assert done.stdout.count(" agrees") == cases, done.stdout[-6000:]


@pytest.fixture(scope="module")
def site(bench):
    folder = bench.folder("drafted")
    model = write_config(folder, hidden=7168, heads=12, layers=2, dense_layers=2, vocab_size=VOCABULARY, **K3_LAYERS)
    targets = [word for name in ("verify", "draft_keys", "draft_mlp", "markov") for word in ("--target", name)]
    return bench.export(model, "--tp", 2, "--rows", 2 * (DRAFTS + 1), "--drafts", DRAFTS, *targets, full_verdicts=False)


def serve(bench, site, setting=None, batches=BATCHES, miswired="", layers=DRAFT_LAYERS, precision="", **speculation):
    config = {
        "method": "dspark",
        "model": str(write_drafter(bench.folder("dspark"), VOCABULARY, layers)),
        "num_speculative_tokens": DRAFTS,
        "draft_sample_method": "probabilistic",
        "rejection_sample_method": "block",
    }
    options = {"tensor_parallel_size": 2, "block_size": 64, "speculative_config": config | speculation}
    environment = {"RIG_TORCH_ATTN_RES": "1", "RIG_MISWIRED": miswired, "RIG_DRAFT_PRECISION": precision}
    return bench.serve(site, setting, script="rig.drafting", environment=environment, batches=batches, **options)


def noted(result, what):
    """By batch."""
    assert all(batch["ranks"][0][what] == batch["ranks"][1][what] for batch in result["batches"])
    return [batch["ranks"][0][what] for batch in result["batches"]]


def tokens(result):
    return [batch["tokens"] for batch in result["batches"]]


@pytest.fixture(scope="module")
def upstream(bench, site):
    return serve(bench, site._replace(packages=None))


def test_the_same_random_numbers_give_the_same_drafts_and_tokens(bench, site, upstream):
    ours = serve(bench, site, {"targets": ["verify", "markov"]})
    assert active(ours, 0) == active(ours, 1) == {"verify:1x4", "verify:2x4", "markov:2x4"}
    plain, *others = noted(ours, "launches")
    passes = sum(len(drafts) == 2 for drafts in noted(ours, "drafts")[0])
    assert plain["markov:2x4"] == passes * 2
    assert plain["verify:2x4"] and others == [{"verify:1x4": 2}, *[{}] * len(NOT_SERVED)]
    assert tokens(ours) == tokens(upstream) and noted(ours, "drafts") == noted(upstream, "drafts")


def test_our_layers_give_the_drafters_hidden_states(bench, site, upstream):
    """Up to their roundings, which may decide a near tie between two drafts."""
    ours = serve(bench, site, {"targets": SEAMS}, [PLAIN])
    assert active(ours, 0) == active(ours, 1) == {"verify:1x4", "verify:2x4", "draft_layers:2x4", "markov:2x4"}
    passes = sum(len(drafts) == 2 for drafts in noted(ours, "drafts")[0])
    assert noted(ours, "launches")[0]["draft_layers:2x4"] == passes * (1 + 2 * DRAFT_LAYERS) > 0
    own, other = (torch.tensor(noted(each, "hidden")[0]) for each in (ours, upstream))
    errors = (own - other).norm(dim=1) / other.norm(dim=1)
    assert errors.max() < 2**-5 and tokens(ours) == tokens(upstream)[:1]


def test_the_start_up_check_allows_for_vllms_fp8_queries_in_five_layers(bench, site):
    ours = serve(bench, site, {"targets": ["draft_layers"]}, [PLAIN[1:]], layers=5, precision="fp8 queries")
    assert active(ours) == {"draft_layers:2x4"}, ours["ranks"][0]["outcomes"]["draft_layers:2x4"]


def test_miswired_seams_are_switched_off(bench, site, upstream):
    ours = serve(bench, site, {"targets": SEAMS}, [PLAIN], miswired="1")
    assert all(f"{seam} is off, WRONG NUMBERS" in ours["log"] for seam in SEAMS) and not active(ours)
    assert noted(ours, "launches") == [{}] and tokens(ours) == tokens(upstream)[:1]


def test_the_published_tests_synthetic_acceptance_runs_on_our_kernels(bench, site):
    """The start-up check has held it against vLLM's. Each step after the first token gives three."""
    method = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    ours = serve(bench, site, {"targets": ["verify", "markov"]}, [[{**PLAIN[0], "max_tokens": 7}]], **method)
    assert active(ours) == {"verify:1x4", "verify:2x4", "markov:2x4"}
    assert noted(ours, "launches")[0]["verify:1x4"] == 2 * 2


def test_other_methods_of_sampling_and_other_caches_stay_with_vllm(bench, site):
    methods = {"draft_sample_method": "greedy", "rejection_sample_method": "standard"}
    ours = serve(bench, site, {"targets": ["draft_keys", *SEAMS]}, [PLAIN[1:] * 2], precision="bf16 cache", **methods)
    assert "draft_layers is off, an MLA cache in torch.bfloat16 is not verified" in ours["log"]
    assert "verify is off, the drafts are not probabilistic" in ours["log"]
    assert "draft_keys is off, the drafter does not have 5 layers" in ours["log"]
    assert "markov is off, it does not serve greedy drafts" in ours["log"] and noted(ours, "launches") == [{}]


def test_our_kernel_fills_the_drafters_caches(bench, site):
    """Of five layers, in FP8. The two prompts have as many tokens as a verification, so it takes them too."""
    ours, theirs = (serve(bench, site, {"targets": seams}, [PLAIN[1:] * 2], layers=5) for seams in (["draft_keys"], []))
    assert active(ours) == {"draft_keys:2x4"} and noted(ours, "launches")[0]["draft_keys:2x4"] >= 2
    own, other = (torch.tensor(noted(each, "first entries")[0]) for each in (ours, theirs))
    assert len(own) >= 2 * 5 and ((own - other).norm(dim=1) < 0.05 * other.norm(dim=1)).all()
    assert tokens(ours) == tokens(theirs)
