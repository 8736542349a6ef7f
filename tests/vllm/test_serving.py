"""`compare`, `draft` and `cost` against a real `vllm serve` on loopback, with a small random K3."""

import importlib.metadata
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import HERE, WARPSMITH_PYTHON, succeed
from rig.models import write_config, write_tokenizer

RELEASE = importlib.metadata.version("vllm")
NGRAM = {"method": "ngram", "prompt_lookup_max": 1}


def warpsmith(*arguments, status=0):
    done = subprocess.run(
        [WARPSMITH_PYTHON, "-m", "warpsmith", *map(str, arguments), "--json"],
        capture_output=True,
        text=True,
        env=os.environ | {"WARPSMITH_VLLM_PYTHON": sys.executable, "NO_PROXY": "127.0.0.1"},
        timeout=1500,
    )
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def model(bench):
    return write_tokenizer(write_config(bench.folder("served"), 256, 1, 2, 2, max_position_embeddings=512))


@pytest.fixture(scope="module")
def serve(model):
    flags = "--host 127.0.0.1 --load-format random --enforce-eager --max-num-seqs 4 --max-num-batched-tokens 512"
    flags += f" --no-enable-prefix-caching --kv-cache-memory-bytes {128 << 20}"
    return f"RIG_TORCH_ATTN_RES=1 PYTHONPATH={HERE} {Path(sys.executable).with_name('vllm')} serve {model} {flags}"


@pytest.fixture(scope="module")
def prompts(bench):
    """Every word is in the prompt, so the n-gram drafter always has something to propose."""
    lines = [{"prompt": " ".join(f"w{i * step % 127 + 1}" for i in range(127)) + " unknown w1"} for step in (1, 2)]
    (path := bench.folder("prompts") / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_fixed_load_on_two_launch_commands(serve, tmp_path):
    speculative = f"{serve} --speculative-config {shlex.quote(json.dumps(NGRAM | {'num_speculative_tokens': 2}))}"
    sizes = ("--input-tokens", 32, "--output-tokens", 12, "--tasks", 2, "--repeats", 1, "--out", tmp_path)
    found = warpsmith("compare", serve, f"VLLM_USE_RUST_FRONTEND=1 {speculative}", *sizes, "--quality-prompts", 1)
    [load], facts = found["loads"], found["candidate"]["facts"]
    assert load["quality"]["verdict"] == "pass" and all(
        kind in load["quality"]["detail"] for kind in ("forced", "decoded")
    )
    assert (load["baseline"]["requests"], load["baseline"]["failed"], load["baseline"]["input_tokens"]) == (2, 0, 32)
    assert load["differences"] == {"drafts": "0 against 2"} and load["speedups"]["decode_tps"]["value"] > 0
    assert (facts["vllm"], facts["context"], facts["gpus"], facts["precision"]) == (RELEASE, 512, 1, "bfloat16")
    assert facts["weights"] and facts["acceptance"] == "real" and found["candidate"]["gpu_hours"] > 0
    assert warpsmith("cost", tmp_path)["speedup"] == pytest.approx(load["speedups"]["total_decode_tps"]["value"])


def test_a_live_search_on_real_prompts(serve, prompts, tmp_path):
    options = ("--backend", "stock", "--speculative-config", json.dumps(NGRAM), "--max-drafts", 2, "--trials", 2)
    load = ("--prompts", prompts, "--output-tokens", 20, "--temperature", 0)
    plan = warpsmith("draft", "--live", serve, *options, *load, "--gpu-hours", 1, "--out", tmp_path)
    assert [(trial["block"], trial["problem"]) for trial in plan["trials"]] == [(0, ""), (2, "")]
    plain, drafted = sorted(tmp_path.glob("trials/*.json"), key=lambda path: path.stat().st_mtime)
    [both] = warpsmith("compare", plain, drafted)["loads"]
    assert both["candidate"]["acceptance_length"] == plan["trials"][1]["points"][0]["tokens_a_step"]
    assert len(both["candidate"]["acceptance_rates"]) == 2 and both["greedy_agreement"] is not None
    assert {"cold_ttft_s", "p90_tps", "task_s"} <= both["speedups"].keys()
    assert "warm_ttft_s" not in both["speedups"], "its prefix cache is off"


def test_vllms_own_counters_give_a_dspark_plan_that_it_accepts(bench, model, tmp_path):
    def rig(*arguments):
        done = bench.module(None, "rig.draft_checks", *arguments)
        assert done.returncode == 0, done.stdout[-3000:]
        return done.stdout

    rig("scrape", scrape := tmp_path / "metrics.txt")
    measured = []
    for users, drafts, ms in ((1, 0, 5), (1, 3, 6), (1, 7, 6), (16, 0, 8), (16, 3, 30)):
        saved = {"output_throughput": 1, "duration": 1, "max_concurrency": users, "start_times": [0], "ttfts": [1]}
        saved |= {"itls": [[ms / 1e3] * 10], "input_lens": [1], "output_lens": [11], "errors": [""]}
        saved |= {
            "spec_decode_num_drafts": 10 * bool(drafts),
            "spec_decode_per_position_acceptance_rates": [0] * drafts,
        }
        saved["label"] = "stock" if (users, drafts) == (16, 0) else "specialized"
        (path := tmp_path / f"{users}x{drafts}.json").write_text(json.dumps(saved))
        measured += ["--measured", path]
    (drafter := tmp_path / "dspark").mkdir()
    config = {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark", "vocab_size": 128, "hidden_size": 256}
    (drafter / "config.json").write_text(
        json.dumps(
            config | {"q_lora_rank": 128, "num_hidden_layers": 1, "target_layer_ids": [0], "num_target_layers": 1}
        )
    )
    options = ("--batch-sizes", "1,16", "--speculative-config", json.dumps({"model": str(drafter)}), "--out", tmp_path)
    plan = warpsmith("draft", "--metrics", scrape, *measured, *options)
    assert plan["best"]["points"][0]["tokens_a_step"] == pytest.approx(1 + 0.8 + 0.5 + 0.4)
    taken = json.loads(rig("accept", tmp_path / "draft.json", model).splitlines()[-1])
    assert (taken["method"], taken["drafts"], taken["sizes"][:4]) == ("dspark", [3] + [0] * 15, [1, 2, 4, 8])


def test_one_server_spans_two_nodes_as_headline_starts_it(bench, tmp_path):
    model = write_tokenizer(write_config(bench.folder("spread"), 256, 2, 2, 2, max_position_embeddings=512))
    flags = "-tp 2 --host 127.0.0.1 --load-format random --enforce-eager --max-num-seqs 2 --no-enable-prefix-caching"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags += f" --kv-cache-memory-bytes {128 << 20} --master-port {probe.getsockname()[1]}"
    serve = [Path(sys.executable).with_name("vllm"), "serve", model, *flags.split()]
    assert succeed(WARPSMITH_PYTHON, "-P", HERE / "rig/two_nodes.py", tmp_path, *serve).split() == ["2", "3"]
