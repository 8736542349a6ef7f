"""A user's own target: the scaffold, the example, captured tensors, and contracts that check nothing."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import cli, row_norm

from warpsmith.contracts.workload import vet
from warpsmith.errors import InputError
from warpsmith.targets.target import built_in_targets, find_target

EXAMPLE = Path(__file__).parents[2] / "examples" / "add_rmsnorm"
QUICK = ("--estimate", "--gpu", "gb300")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_new_target_passes_at_once_and_replaces_no_file(tmp_path):
    cli("new", folder := tmp_path / "my kernel")
    assert cli("evaluate", folder, "--full", *QUICK)[0]["verdict"] == "pass"
    (folder / "kernel.py").write_text("mine")
    assert "already" in cli("new", folder, status=2)[0]["error"] and (folder / "kernel.py").read_text() == "mine"


def test_the_example_is_optimized(tmp_path):
    result, _ = cli("optimize", EXAMPLE, "--run-dir", tmp_path, "--trials", 2, *QUICK)
    assert result["best_us"] < result["start_us"]


@pytest.fixture
def captured(target_folder):
    (target_folder / "captures").mkdir()
    edit(target_folder / "contract.py", "make_case(4, timed", 'make_case(4, capture="layer 3", timed')
    return lambda **tensors: save_file(tensors, target_folder / "captures" / "layer 3.safetensors")


def test_captured_rows_find_what_random_ones_miss(target_folder, captured, tmp_path):
    """The kernel clamps its inputs to a range that real activations leave."""
    x = torch.randn(50, 1024)
    x[:, 7], x[:, 8] = 3e4, 1e4
    captured(x=x.bfloat16())
    contract = find_target(str(target_folder)).contract
    drawn = [contract.generate(contract.cases[0], torch.Generator().manual_seed(seed))["x"] for seed in (0, 1)]
    assert not torch.equal(*drawn) and all((x.bfloat16() == row).all(1).any() for row in drawn[0])

    clamp = (
        "    square = ",
        "    values = cute.where(values > 2e4, cute.full_like(values, 2e4), values)\n    square = ",
    )
    (clamping := tmp_path / "clamping.py").write_text(row_norm(clamp).kernel)
    assert cli("evaluate", target_folder, "--kernel", clamping, *QUICK, status=1)[0]["gates"]["numerics"] == "fail"
    captured(x=torch.randn(2, 1024))  # and a cached verdict of the other file must not answer
    cli("evaluate", target_folder, "--kernel", clamping, *QUICK)

    options = ("optimize", target_folder, "--run-dir", run := tmp_path / "run", "--trials", 0, *QUICK)
    cli(*options)
    captured(x=x)
    assert "another version" in cli(*options, status=2)[0]["error"]
    shutil.rmtree(target_folder)
    cli("kit", run, "--out", tmp_path / "kit")
    assert len(list((tmp_path / "kit").glob("contracts/*/captures/layer 3.safetensors"))) == 1


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"weights": torch.ones(1024)}, "did you mean 'weight'"),
        ({"x": torch.ones(9, 512)}, r"x has the shape \(4, 512\)"),
        ({"x": torch.full((9, 1024), torch.nan)}, "not finite"),
        ({}, "holds no tensor"),
        (None, "unknown capture 'layer 3'"),
        (b"short", "not a whole safetensors file"),
    ],
)
def test_a_bad_capture_is_refused(target_folder, captured, tensors, words):
    if isinstance(tensors, bytes):
        (target_folder / "captures" / "layer 3.safetensors").write_bytes(tensors)
    elif tensors is not None:
        captured(**tensors)
    contract = find_target(str(target_folder)).contract
    with pytest.raises(InputError, match=words):
        contract.generate(contract.cases[0], torch.Generator())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([("    return [Write(", "    return [] and [Write(")], "does nothing"),
        ([('Write("out", x *', 'Write("out", 0 * x *')], "only writes zeros"),
        (
            [
                ('"x", "input"', '"x", "state"'),
                ("    return [Write(", '    return [Write("x", x * (1 + 1e-9))] or [Write('),
            ],
            "does nothing",
        ),
    ],
)
def test_a_contract_that_passes_a_lazy_kernel_is_refused(target_folder, changes, words):
    for change in changes:
        edit(target_folder / "contract.py", *change)
    assert (
        f"a kernel that {words} would pass case 4-normal"
        in cli("evaluate", target_folder, *QUICK, status=2)[0]["error"]
    )


@pytest.mark.parametrize("target", built_in_targets(), ids=lambda target: target.name)
@pytest.mark.slow
def test_no_built_in_contract_passes_one(target):
    assert vet(target.contract, next(case for case in target.contract.cases if case.quick and case.timed)) == b""
