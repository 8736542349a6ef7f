"""The second demo: from a definition, through replayed patches, to an operator."""

import importlib
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from support import cli
from support.emulated_card import EmulatedCard


@pytest.mark.slow
def test_from_a_definition_to_an_operator(tmp_path, monkeypatch):
    target, run = (
        shutil.copytree(Path(__file__).parents[2] / "examples/silu_quant", tmp_path / "silu_quant"),
        tmp_path / "run",
    )
    cli("new", target, "--from", target / "definition.json", "--workloads", target / "workload.jsonl")
    result, shown = cli("optimize", target, "--run-dir", run, "--trials", 4, "--estimate", "--gpu", "gb300")
    assert result["proposer"] == "replay" and "model-written" in shown
    assert {each["verdict"] for each in result["candidates"][1:]} == {"pass"}
    assert result["best_us"] < result["start_us"]
    cli("review", run, "--approve", "best")
    wheel = cli("export", run, "--format", "torch", "--name", "demo_ops", "--out", tmp_path, "--allow-estimated")[0][
        "wheel"
    ]
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(importlib.import_module("demo_ops.calling"), "card_for", lambda *_: EmulatedCard())

    x = torch.randn(100, 8192).bfloat16()
    quantized, scales = torch.ops.demo_ops.silu_quant(x, 1e-6)
    gate, up = x.float().chunk(2, -1)
    restored = quantized.float() * scales.repeat_interleave(128, -1)
    torch.testing.assert_close(restored, torch.nn.functional.silu(gate) * up, rtol=0.07, atol=1e-4)
    torch.library.opcheck(torch.ops.demo_ops.silu_quant.default, (x[:2], 1e-6))
