"""python -m rig.draft_checks scrape FILE | accept PLAN MODEL: vLLM's own classes on both ends of `warpsmith draft`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace


def scrape(path):
    """Of 100 drafts of three, 20 are refused at once, 30 after one token, 10 after two, and 40 are accepted whole."""
    from prometheus_client import CollectorRegistry, generate_latest
    from vllm.v1.spec_decode.metrics import SpecDecodingProm, SpecDecodingStats

    registry, stats = CollectorRegistry(), SpecDecodingStats.new(7)
    labels = {engine: ["k3", str(engine)] for engine in (0, 1)}
    counters = SpecDecodingProm(
        SimpleNamespace(num_speculative_tokens=7), ["model_name", "engine"], labels, False, registry
    )
    for accepted in [0] * 10 + [1] * 15 + [2] * 5 + [3] * 20:
        stats.observe_draft_stats_per_req(3, accepted, 3)
    for engine in labels:
        counters.observe(stats, engine)
    Path(path).write_bytes(generate_latest(registry))


def accept(path, model):
    """Prints the drafts that vLLM's scheduler would give batches of 1 to 16, and the graphs' request counts."""
    import shlex

    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    words = ["--model", model, *shlex.split(json.loads(Path(path).read_text())["arguments"])]
    arguments = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words))
    sizes = arguments.compilation_config.decode_cudagraph_capture_request_sizes
    from vllm.config import ParallelConfig

    config = arguments.create_speculative_config(arguments.create_model_config(), ParallelConfig())
    drafts = build_dynamic_sd_schedule_lookup(
        config.num_speculative_tokens_per_batch_size, 16, config.num_speculative_tokens
    )
    print(json.dumps({"method": config.method, "drafts": drafts[1:], "sizes": sizes}))


if __name__ == "__main__":
    {"scrape": scrape, "accept": accept}[sys.argv[1]](*sys.argv[2:])
