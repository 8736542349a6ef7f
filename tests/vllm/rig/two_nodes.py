"""In warpsmith's environment: starts the `vllm serve` after FOLDER on two nodes, and asks it for 3 tokens."""

import sys
from pathlib import Path

from warpsmith.serving.ab.loads import workloads
from warpsmith.serving.ab.options import LoadOptions, ServerOptions
from warpsmith.serving.ab.runner import Runner
from warpsmith.serving.ab.sides import live_side
from warpsmith.serving.nodes import Nodes

BOTH_HERE = """sh -c 'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@"' launcher"""

folder = Path(sys.argv[1])
line = Nodes(2, BOTH_HERE, "127.0.0.1").serve_line(sys.argv[2:], Path(__file__).parents[1], folder / "node.sh")
(folder / "prompts.txt").write_text("w1 w2 w3\n")
load = LoadOptions(prompts=folder / "prompts.txt", output_tokens=3)
side = live_side("baseline", f"RIG_TORCH_ATTN_RES=1 {line}", ServerOptions(start_timeout=900), load, {}, 0)
runner = Runner(side, workloads(load), folder / "side.json", lambda status: None)
runner.run(0)
print(runner.result.facts.gpus, runner.result.runs[0].requests[0].output_tokens)
