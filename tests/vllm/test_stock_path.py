"""An exported wheel in real vLLM, generating from a small random BF16 K3 while our PTX runs in the emulator."""

import json
import shutil
import sys

import pytest
import torch
from conftest import succeed
from rig.models import write_config

LAYERS, KDA_LAYERS = 4, 3


def gap(ours, theirs, order=torch.inf):
    return float(torch.dist(torch.tensor(ours["logprobs"]), torch.tensor(theirs["logprobs"]), order))


def is_as_exact(ours, theirs, exact):
    """Two right BF16 engines differ by their rounding alone, so the bound is vLLM's own error against float32.

    The largest of some 2,000 errors varies more by chance than their RMS does.
    """
    assert gap(theirs, exact) < 0.3, "against another model's numbers, any two engines would be as exact"
    rms, largest = (gap(ours, exact, order) / gap(theirs, exact, order) for order in (2, torch.inf))
    print(f"our error is {rms:.2f} times vLLM's by RMS, and {largest:.2f} times at its largest")
    return gap(ours, theirs) > 0 and rms < 1.3 and largest < 2


def active(result, rank=0):
    return {name for name, (used, _, _) in result["ranks"][rank]["outcomes"].items() if used}


@pytest.fixture(scope="module")
def stock(bench, small):
    result = bench.serve(small._replace(packages=None))
    assert torch.tensor(result["logprobs"]).std(1).min() > 0.5, "flat log-probabilities would agree with anything"
    return result


@pytest.fixture(scope="module")
def exact(bench, small):
    return bench.serve(small._replace(packages=None), dtype="float32")


@pytest.fixture(scope="module")
def broken(bench, small):
    return bench.break_kda(small)


def test_the_wheel_needs_only_what_vllm_brings(bench, small):
    report = json.loads(
        succeed(sys.executable, "-m", "pip", "install", "-q", "--dry-run", "--no-index", "--report", "-", small.wheel)
    )
    assert [each["metadata"]["name"] for each in report["install"]] == ["warpsmith_vllm"]
    code = (
        "import importlib.util, sys; assert not importlib.util.find_spec('warpsmith');"
        "import warpsmith_vllm.export.runtime.dispatcher; assert 'cutlass' not in sys.modules"
    )
    assert (done := bench.python(small.packages, "-c", code)).returncode == 0, done.stdout


def test_installed_but_off_it_changes_nothing(bench, small, stock):
    result = bench.serve(small)
    assert (result["logprobs"], result["ranks"]) == (stock["logprobs"], stock["ranks"])
    assert "warpsmith_vllm" not in result["ranks"][0]["packages"] and "warpsmith export" not in result["log"]


def test_our_kernels_take_every_decode_step_and_no_prefill(bench, small, stock, exact):
    result = bench.serve(small, {})
    steps = result["ranks"][0]["steps"]
    kinds = {(bool(step["prefills"]), bool(step["decodes"])) for step in steps}
    assert kinds == {(True, False), (True, True), (False, True)}
    for step in steps:
        ours = {f"attn_res:{step['rows']}": 2 * LAYERS, f"kda_decode:{step['rows']}x1": KDA_LAYERS}
        assert step["launches"] == ({} if step["prefills"] else ours)
    assert {step["rows"] for step in steps if not step["prefills"]} == {1, 2, 3}
    assert is_as_exact(result, stock, exact)
    assert "kda_decode is ACTIVE, faster than vLLM's: rows 1x1 (1.25x measured), 2x1" in result["log"]
    assert "kda_decode is off, the server verifies 1 tokens a request: rows 1x3" in result["log"]


def test_a_broken_kernel_would_show_in_the_log_probabilities(bench, broken, stock, exact):
    result = bench.serve(
        broken, {"pin": [f"kda_decode:{rows}x1" for rows in (1, 2, 3)]}, environment={"RIG_UNCHECKED": "1"}
    )
    assert len(active(result)) == 3 and gap(result, stock) > 0 and not is_as_exact(result, stock, exact)


def test_the_start_up_check_catches_a_broken_kernel_and_leaves_no_trace(bench, broken, stock):
    result = bench.serve(broken, {"targets": ["kda_decode"]})
    assert not active(result) and "kda_decode is off, WRONG NUMBERS: rows 1x1 (its " in result["log"]
    assert not any(step["launches"] for step in result["ranks"][0]["steps"])
    assert result["logprobs"] == stock["logprobs"]
    assert "kda_decode:1x1 is pinned, but: WRONG NUMBERS" in bench.serve(
        broken, {"pin": ["kda_decode:1x1"]}, fails=True
    )


def test_no_clock_decides_by_default_and_an_unverified_mode_stands_aside(bench, small):
    environment = {"RIG_SLOW": '[[0, "prefix", 2]]'}
    result = bench.serve(small, {}, environment=environment, mamba_ssm_cache_dtype="bfloat16")
    assert active(result) == {"attn_res:1", "attn_res:2", "attn_res:3"}
    assert "a recurrent state in torch.bfloat16 is not verified" in result["log"]
    assert "ACTIVE, NOT FASTER than vLLM's, and kept so that replicas agree: rows 2" in result["log"]
    assert 'give every replica "pin": ["attn_res:1", "attn_res:3"]' in result["log"]
    assert active(bench.serve(small, {"pin": ["attn_res:2"]})) == {"attn_res:2"}


def test_the_ranks_of_a_race_agree(bench, small):
    site = bench.export(small.model, "--tp", 2, "--rows", "2,3", "--target", "kda_decode")
    environment = {"RIG_SLOW": '[[1, "state", 2]]', "RIG_WORKERS": "spawn"}  # so each rank loads the plugin itself
    result = bench.serve(site, {"race": True}, tensor_parallel_size=2, environment=environment)
    assert active(result, 0) == active(result, 1) == {"kda_decode:3x1"} and "on rank 1" in result["log"]
    assert result["ranks"][0]["steps"] == result["ranks"][1]["steps"]
    assert any(step["launches"] for step in result["ranks"][1]["steps"])


def test_every_unmet_requirement_is_listed(bench, small):
    packages = shutil.copytree(small.packages, bench.folder("damaged") / "site")
    bundle = next(packages.glob("warpsmith_vllm/bundles/*.zip"))
    bundle.write_bytes(bundle.read_bytes()[:100])
    other = write_config(bench.folder("model"), hidden=256, heads=2, layers=4, dense_layers=4)
    site = small._replace(model=other, packages=packages)
    log = bench.serve(site, {"pins": []}, dtype="float32", environment={"RIG_REAL_CARD": "1"}, fails=True)
    for problem in (
        "unknown setting 'pins'; did you mean 'pin'?",
        "pass --dtype bfloat16",
        f"{bundle} was edited or truncated",
        "hidden_size = 512, and the model has 256",
        "gb300 (sm_103a), and the GPU is missing",
    ):
        assert problem in log


def test_a_card_with_other_sms_is_refused(bench, small):
    log = bench.serve(small, {}, environment={"RIG_SMS": "148"}, fails=True)
    assert "for gb300 with 152 SMs, and this Emulated GPU has 148" in log


def test_another_model_is_refused(bench, small):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    ((model := bench.folder("llama")) / "config.json").write_text(json.dumps(config))
    assert "the model is a LlamaForCausalLM, not Kimi K3" in bench.serve(small._replace(model=model), {}, fails=True)


def test_the_smoke_test_passes_a_good_export(bench, small):
    options = ["--enforce-eager", "--max-model-len", 16, "--max-num-seqs", 2, "--kv-cache-memory-bytes", 128 << 20]
    options += ["--no-enable-prefix-caching", "--additional-config", '{"warpsmith": {"targets": ["attn_res"]}}']
    done = bench.module(small.packages, "warpsmith_vllm.serving.plugin.smoke", "--model", small.model, *options)
    assert done.returncode == 0 and "passed; launched or captured: {'attn_res:" in done.stdout, done.stdout[-4000:]


def test_speculative_verify(bench, small, exact):
    # The forced tokens repeat, so the n-gram drafts are soon accepted.
    options = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}}
    ours, theirs = bench.serve(small, {}, **options), bench.serve(small, **options)
    assert "kda_decode:1x3" in active(ours) and is_as_exact(ours, theirs, exact)
    assert any("kda_decode:1x3" in step["launches"] for step in ours["ranks"][0]["steps"])
