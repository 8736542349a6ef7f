"""`export --format torch` and `--format solution`, with the emulator in the GPU's place."""

import importlib
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROW_NORM, SCALED_ROWS, cli
from support.emulated_card import EmulatedCard

DEFINITION = {
    "name": "decay_add",
    "axes": {"batch": {"type": "var"}, "width": {"type": "const", "value": 32}},
    "inputs": {
        "x": {"shape": ["batch", "width"], "dtype": "float32"},
        "state": {"shape": ["batch", "width"], "dtype": "float32"},
        "bias": {"shape": ["width"], "dtype": "float32", "optional": True},
        "scale": {"shape": None, "dtype": "float32"},
        "power": {"shape": None, "dtype": "int32", "optional": True},
    },
    "outputs": {
        "y": {"shape": ["batch", "width"], "dtype": "bfloat16"},
        "state": {"shape": ["batch", "width"], "dtype": "float32"},
    },
    "reference": "def run(x, state, bias, scale, power=1):\n"
    "    y = x**power if bias is None else x + bias\n    return y.bfloat16(), state * scale\n",
}
KERNEL = """
import cutlass
import cutlass.cute as cute

@cute.jit
def launch(x: cute.Tensor, state: cute.Tensor, bias: cute.Tensor | None, y: cute.Tensor, scratch, scale, stream):
    step(x, state, bias, y, scratch, scale).launch(grid=(x.shape[0], 1, 1), block=(32, 1, 1), stream=stream)

@cute.kernel
def step(x, state, bias, y, scratch, scale):
    at = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    y[at] = cutlass.BFloat16(x[at] if cutlass.const_expr(bias is None) else x[at] + bias[at[1]])
    state[at] = state[at] * scale
    cute.make_tensor(scratch, cute.make_layout((64, 32)))[at] = scale
"""
GPU = "--estimate", "--gpu", "gb300"


@pytest.fixture(scope="module")
def runs(_isolated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    (folder / "definition.json").write_text(json.dumps(DEFINITION))
    cli("new", folder / "decay-add", "--from", folder / "definition.json", "--axis", "batch=1..8")
    (folder / "decay-add/kernel.py").write_text(KERNEL)
    found = {target.name: folder / f"{target.name}.run" for target in (folder / "decay-add", SCALED_ROWS, ROW_NORM)}
    for target in (folder / "decay-add", SCALED_ROWS, ROW_NORM):
        cli("optimize", target, "--run-dir", found[target.name], "--trials", 0, *GPU)
        refusal = cli("export", found[target.name], "--format", "torch", "--out", folder / "none", status=2)[0]["error"]
        assert "has no approved candidate" in refusal
        cli("review", found[target.name], "--approve", "c0")
    return found


@pytest.fixture(scope="module")
def site(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    result, _ = cli(
        "export", *runs.values(), "--format", "torch", "--name", "my_ops", "--out", folder, "--allow-estimated"
    )
    zipfile.ZipFile(result["wheel"]).extractall(folder)
    return folder


def emulated(package, monkeypatch):
    card = EmulatedCard()
    monkeypatch.setattr(importlib.import_module(f"{package}.calling"), "card_for", lambda *_: card)
    return card


@pytest.fixture
def card(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    return emulated("my_ops", monkeypatch)


def test_the_operators_compute_what_their_contracts_say(card):
    ops = torch.ops.my_ops
    for rows in (1, 9, 300):
        x = torch.randn(rows, 96)[:, :64]
        assert torch.equal(ops.scaled_rows(x, 2.0, True), -2 * x)
    x, weight = torch.randn(4, 1024), torch.randn(1024)
    torch.testing.assert_close(
        ops.row_norm(x, weight), torch.nn.functional.rms_norm(x, (1024,), weight, 1e-5).bfloat16()
    )
    x, state, bias = torch.randn(5, 32), torch.ones(5, 32), torch.randn(32)
    assert torch.equal(ops.decay_add(x, state, bias, 0.5), (x + bias).bfloat16())
    assert torch.equal(ops.decay_add(x, state, None, 0.5), x.bfloat16()) and (state == 0.25).all()


def test_opcheck(card):
    ops = torch.ops.my_ops
    torch.library.opcheck(ops.scaled_rows.default, (torch.randn(7, 64), 1.5, False))
    torch.library.opcheck(ops.row_norm.default, (torch.randn(4, 1024), torch.randn(1024)), {"settled": True})
    for bias in (None, torch.randn(32)):
        torch.library.opcheck(ops.decay_add.default, (torch.randn(3, 32), torch.randn(3, 32), bias, 2.0))


def test_one_compiled_graph_serves_every_bucket(card):
    graphs = []
    compiled = torch.compile(
        lambda x: torch.ops.my_ops.scaled_rows(x + 1, 2.0, False),
        backend=lambda graph, _: graphs.append(graph) or graph,
        dynamic=True,
        fullgraph=True,
    )
    for rows in (3, 20, 290):
        assert torch.equal(compiled(x := torch.randn(rows, 64)), 2 * (x + 1))
    assert len(graphs) == 1
    with pytest.raises(ValueError, match="rows is 301"):
        compiled(torch.randn(301, 64))


@pytest.mark.parametrize(
    ("x", "factor", "message"),
    [
        (torch.ones(301, 64), 1.0, "rows is 301, and was checked for .*257 to 300"),
        (torch.ones(0, 64), 1.0, "rows is 0"),
        (torch.ones(4, 32), 1.0, r"x has the shape \[4, 32\], and was checked for \[4, 64\]"),
        (torch.ones(4, 64).half(), 1.0, r"x is torch.float16 of shape \[4, 64\], and must be torch.float32"),
        (torch.ones(64, 4).T, 1.0, "x has the strides"),
        (torch.ones(4, 66)[:, :64], 1.0, "stride is 66, and was checked for 64 to 256 in steps of 4"),
        (torch.ones(4, 68)[:, 1:65], 1.0, "aligned to 16 bytes"),
        (torch.ones(4, 64), 3.5, "factor is 3.5, and was checked for 0.5 to 3.0"),
        (torch.ones(4, 64), float("nan"), "factor is nan"),
    ],
)
def test_a_call_outside_what_was_checked_is_refused(card, x, factor, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.my_ops.scaled_rows(x, factor, False)
    assert not card.launched


def test_a_tensor_that_is_written_may_overlap_no_other(card):
    with pytest.raises(ValueError, match="state is written in place, and shares its memory with x"):
        torch.ops.my_ops.decay_add((both := torch.ones(3, 32))[:2], both[1:], None, 1.0)


def test_weights_are_read_early_only_if_the_caller_says_that_they_are_settled(card):
    for settled in (False, True):
        torch.ops.my_ops.row_norm(torch.ones(4, 1024), torch.ones(1024), settled=settled)
    assert [bundle.launches[0].pdl for bundle, _ in card.launched] == [False, True]


def test_each_stream_and_each_graph_has_scratch_of_its_own(card):
    for card.current_stream, card.graph in ((0, 0), (1, 0), (0, 5), (0, 5), (0, 6), (0, 0)):
        torch.ops.my_ops.decay_add(torch.ones(2, 32), torch.ones(2, 32), None, 1.0)
    addresses = [tensors["scratch"].data_ptr() for _, tensors in card.launched]
    assert list(map(addresses.index, addresses)) == [0, 1, 2, 2, 4, 0]


def test_the_wheel_needs_neither_warpsmith_nor_the_compiler(site):
    code = (
        "import sys; sys.modules.update(warpsmith=None, cutlass=None, pydantic=None)\n"
        "import torch, my_ops\nmy_ops.scaled_rows(torch.ones(4, 64), 1.0, False)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=site, capture_output=True, text=True)
    assert done.stderr.strip().endswith("the tensors are on cpu, and these kernels need a CUDA device"), done.stderr
    assert not list(site.glob("my_ops/source/**/*.py")) and list(site.glob("my_ops/source/*/kernel.py.txt"))


def test_a_solution_answers_to_its_definition(runs, tmp_path, monkeypatch):
    export = "export", runs["decay-add"], "--format", "solution", "--out", tmp_path
    assert "has never run on a GPU" in cli(*export, status=2)[0]["error"]
    solution = json.loads(Path(cli(*export, "--allow-estimated")[0]["solution"]).read_text())
    assert (solution["definition"], solution["spec"]["entry_point"]) == ("decay_add", "main.py::run")
    for source in solution["sources"]:
        assert source["content"]
        (path := tmp_path / "solved" / source["path"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source["content"])
    monkeypatch.syspath_prepend(tmp_path)
    emulated("solved", monkeypatch)
    run, x = importlib.import_module("solved.main").run, torch.randn(3, 32)
    y, state = run(x, torch.ones(3, 32), None, torch.tensor(2.0), None)
    assert torch.equal(y, x.bfloat16()) and (state == 2).all()
    with pytest.raises(ValueError, match="checked only for power=1"):
        run(x, state, None, 2.0, 3)
    assert "has a solution.json already" in cli(*export, "--allow-estimated", status=2)[0]["error"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ((), "--format torch makes an operator of any target"),
        (("--format", "torch", "--tp", 8), "go with --format vllm"),
        (("--format", "torch", "--name", "os"), "that no other package has"),
        (("--format", "torch", "--rows", 8, "--allow-estimated"), "--rows is for a compile-time row count"),
    ],
)
def test_options_that_do_not_fit(runs, tmp_path, more, message):
    assert message in cli("export", runs["scaled_rows"], "--out", tmp_path, *more, status=2)[0]["error"]
