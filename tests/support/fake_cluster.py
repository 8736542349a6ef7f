"""A cluster on this machine: an srun that starts every node's process here, and an environment with the fake vLLM."""

import sys
from pathlib import Path

from support import fake_gpu_environment

SRUN = """#!/bin/sh
nodes=$2
while [ "${1#/}" = "$1" ] && [ "$1" != sh ]; do shift; done
for node in $(seq 0 $((nodes - 1))); do SLURM_NODEID=$node "$@" & started="$started $!"; done
trap 'kill $started; wait' TERM
wait
"""
VLLM = """#!{python}
import json, pathlib, runpy, sys

if sys.argv[1] == "serve":
    runpy.run_path({server!r}, run_name="__main__")
flags, folder = dict(each[2:].partition("=")[::2] for each in sys.argv), sys.argv[sys.argv.index("--result-dir") + 1]
count, tokens = int(flags["num-prompts"]), int(flags["random-output-len"])
saved = dict(start_times=0, ttfts=0.1, itls=[0.001] * (tokens - 1), input_lens=1, output_lens=tokens, errors="")
pathlib.Path(folder, "result.json").write_text(json.dumps({{name: [value] * count for name, value in saved.items()}}))
with open({benches!r}, "a") as file:
    print(json.dumps(flags), file=file)
"""


def environment(folder, *, nodes, fault="", release="0.36.0"):
    """Each node has the driver double's two GPUs. `folder / "benches"` gets the flags of each `vllm bench serve`."""
    server = str(Path(__file__).with_name("fake_server.py"))
    vllm = VLLM.format(python=sys.executable, server=server, benches=str(folder / "benches"))
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in {"srun": SRUN, "vllm": vllm, "python": f"#!/bin/sh\necho {release} 1 2\n"}.items():
        (folder / "bin" / name).write_text(text)
        (folder / "bin" / name).chmod(0o755)
    return fake_gpu_environment(fault) | {
        "PATH": f"{folder / 'bin'}:/usr/bin:/bin",
        "WARPSMITH_VLLM_PYTHON": str(folder / "bin/python"),
        "SLURM_JOB_NUM_NODES": str(nodes),
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
