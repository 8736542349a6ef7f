"""Launches of NVIDIA's examples, for the instructions that neither our kernels nor vLLM's use.

$CUTLASS names a checkout of github.com/NVIDIA/cutlass. The GPUs have few SMs, so that each block takes several tiles.
"""

import linecache
import os
import pickle
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cutlass_examples import EXAMPLES

from scenes.stage import Stage
from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.format import Bundle
from warpsmith.hardware import gpu_named

Memory = dict[int, bytes]


class Example(NamedTuple):
    gpu: str
    command: str
    about: str
    """A pattern for the opcodes, or else the source lines, that it is here for."""


RECORDED = {
    "nvidia_wgmma": Example("h100-4sm", "hopper/kernel/dense_gemm/dense_gemm.py --mnkl 128,256,1024,1", "wgmma"),
    "nvidia_wgmma_persistent": Example(
        "h100-4sm", "hopper/kernel/dense_gemm/dense_gemm_persistent.py --mnkl 384,256,512,1", "wgmma"
    ),
    "nvidia_pairs": Example(
        "b200-4sm",
        "blackwell/kernel/dense_gemm/dense_gemm_persistent.py --mnkl 768,512,512,1 --ab_dtype Float16 "
        "--use_2cta_instrs --mma_tiler_mn 256,128 --cluster_shape_mn 2,1",
        r"cta_group::2|shared::cluster|tmem\.",
    ),
    "nvidia_tensor_maps": Example(
        "b200-4sm",
        "blackwell/kernel/grouped_gemm/grouped_gemm.py --num_groups 3 "
        "--problem_sizes_mnkl (128,128,0,1),(384,256,128,1),(256,384,64,1)",
        "tensormap",
    ),
    "nvidia_launch_control": Example(
        "b200-4sm", "blackwell/kernel/dense_gemm/dense_gemm_persistent_dynamic.py --mnkl 512,512,128,1", "clc"
    ),
}


@cache
def _recording(name: str) -> tuple[Bundle, Memory, Memory]:
    example, recorder = RECORDED[name], Path(__file__).parents[1] / "record_launch.py"
    script, *arguments = example.command.split()
    with tempfile.NamedTemporaryFile() as file:
        command = [recorder, file.name, Path(os.environ["CUTLASS"], EXAMPLES, script), *arguments]
        check = [sys.executable, "-m", "warpsmith", "check", "--gpu", example.gpu, *map(str, command)]
        done = subprocess.run(check, capture_output=True, text=True)
        data = file.read()
    assert data, done.stdout + done.stderr
    ptx, launch, before, after = pickle.loads(data)
    return assemble(ptx, [launch], gpu_named(example.gpu).arch), before, after


def is_about(name: str, place: str, opcode: str) -> bool:
    """`place` is a file's name and a line."""
    script = Path(os.environ["CUTLASS"], EXAMPLES, RECORDED[name].command.split()[0])
    file, _, line = place.partition(":")
    source = linecache.getline(str(script), int(line)) if file == script.name else ""
    return bool(re.search(RECORDED[name].about, f"{opcode} {source}"))


def play(stage: Stage, name: str) -> None:
    """The numbers are wrong if memory ends up otherwise than it did in the program, which passes its own check."""
    bundle, before, after = _recording(name)
    stage.open(gpu=gpu_named(RECORDED[name].gpu))
    memory = {index: np.frombuffer(bytearray(data), np.uint8) for index, data in before.items()}
    for index, data in memory.items():
        stage.machine.add_buffer(f"tensor {index}", data, index=index)
    stage.machine.enqueue(stage.admit(name, bundle), {})
    stage.findings = stage.machine.run()
    stage.problems += [f"tensor {index} differs" for index, data in memory.items() if data.tobytes() != after[index]]
