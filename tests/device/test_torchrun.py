"""Several ranks under the real torchrun on loopback, with the driver double as their GPUs. A node has two."""

import json
import sys

import pytest
from support import RANK_SUM, cli, fake_gpu_environment
from test_kit import run_kit

pytestmark = pytest.mark.processes


def test_what_fits_the_machine_is_measured_by_its_slowest_rank(use_fake_gpu):
    use_fake_gpu()
    verdict, _ = cli("evaluate", RANK_SUM)
    assert [(t["case"], t["source"], t["us"]) for t in verdict["timings"]] == [("tp2", "measured", pytest.approx(4))]
    assert "it needs 4 GPUs, and this machine has 2" in verdict["cases"][1]["warnings"][0]


def test_a_fault_on_one_rank_fails_the_kernel(use_fake_gpu):
    use_fake_gpu("illegal")
    assert "rank 1: CudaError" in cli("evaluate", RANK_SUM, status=1)[0]["cases"][-1]["problem"]


def test_a_kit_starts_its_ranks_by_the_users_command(tmp_path):
    cli("kit", "--target", RANK_SUM, "--gpu", "gb300", "--out", tmp_path / "kit")
    (starter := tmp_path / "start").write_text(
        f'#!/bin/sh\necho "$1 $2" >> {tmp_path}/asked; ranks=$(($1 * $2)); shift 2\n'
        f"exec {sys.executable} -m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 "
        '--local-addr 127.0.0.1 --nproc-per-node $ranks "$@"'
    )
    starter.chmod(0o755)
    done = run_kit(tmp_path / "kit", **fake_gpu_environment(), WARPSMITH_TORCHRUN=f"{starter} {{nodes}} {{per_node}}")
    assert done.returncode == 0 and (tmp_path / "asked").read_text() == "1 2\n1 2\n2 2\n", done.stdout
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    times = [results[f"rank_sum tp{n} kernels"]["contenders"]["shipped"]["samples_us"][0] for n in (2, 4)]
    assert times == pytest.approx([4, 8])
