"""`warpsmith new --from`, on definitions that have the quirks of the ecosystem's own."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support import HOSTILE, cli

from warpsmith.contracts import search
from warpsmith.contracts.workload import Workload
from warpsmith.targets.target import find_target


def tensor(dtype, *shape, **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def scalar(dtype, **more):
    return {"shape": None, "dtype": dtype, **more}


VAR = {"type": "var"}
NORM = {
    "name": "add_norm",
    "axes": {"batch": VAR, "hidden": {"type": "const", "value": 128}, "half": VAR},
    "constraints": ["hidden == 2 * half", "the batch is small"],
    "inputs": {
        "hidden_states": tensor("bfloat16", "batch", "hidden"),
        "residual": tensor("bfloat16", "batch", "hidden"),
        "bias": tensor("float32", "half", optional=True),
        "eps": scalar("float32"),
        "negate": scalar("bool"),
    },
    "outputs": {
        "output": tensor("bfloat16", "batch", "half"),
        "sum": tensor("bfloat16", "batch", "hidden", param="residual"),
    },
    "reference": """import torch
def _add_norm_reference(input, residual, eps, negate, bias=None):
    total = input.float() + residual.float()
    out = (total * (total.square().mean(-1, keepdim=True) + eps).rsqrt())[:, :64]
    out = out if bias is None else out + bias
    return (-out if negate else out).to(input.dtype), total.to(input.dtype)
""",
}
PAGED = {
    "name": "paged",
    "axes": {name: VAR for name in ("batch", "num_pages", "len_indptr", "num_kv_indices")},
    "constraints": ["len_indptr == batch + 1", "num_kv_indices == kv_indptr[-1].item()"],
    "inputs": {
        "cache": tensor("float32", "num_pages", 8),
        "kv_indptr": tensor("int32", "len_indptr"),
        "kv_indices": tensor("int32", "num_kv_indices"),
    },
    "outputs": {"out": tensor("float32", "batch", 8)},
    "reference": """import torch
def run(cache, kv_indptr, kv_indices):
    assert kv_indptr[0] == 0 and kv_indptr[-1] == len(kv_indices)
    return torch.stack([cache[each.long()].sum(0) for each in kv_indices.split(kv_indptr.diff().tolist())])
""",
}


@pytest.fixture
def new(tmp_path):
    def make(definition, workloads=None, *more, status=0):
        (path := tmp_path / "definition.json").write_text(
            definition if isinstance(definition, str) else json.dumps(definition)
        )
        if workloads is not None:
            (tmp_path / "workload.jsonl").write_text(
                "\r\n".join(map(json.dumps, workloads)) + "\r\n\r\n", encoding="utf-8-sig"
            )
            more = (*more, "--workloads", tmp_path / "workload.jsonl")
        result, shown = cli("new", tmp_path / "made", "--from", path, *more, status=status)
        assert (tmp_path / "made/contract.py").exists() == (status == 0)
        assert status or "trusted, like a contract" in shown
        return result["error"] if status else find_target(result["target"]).contract

    return make


def passes_its_own_full_tier(contract):
    for case in (*contract.cases, *search.hidden_cases(contract, 0), *search.tours(contract)):
        workload = Workload(contract, case, 0)
        for _ in range(case.epochs):
            workload.begin_epoch()
            workload.play_reference()
            assert workload.judge().problem is None
    return True


def test_axes_scalars_and_in_place_and_optional_arguments(new):
    contract = new(NORM)
    case = contract.cases[0]
    roles = {each.name: (each.role, each.shape) for each in contract.buffers(case) if each.is_judged}
    assert roles == {
        "hidden_states": ("input", (1, 128)),
        "residual": ("state", (1, 128)),
        "bias": ("input", (64,)),
        "output": ("output", (1, 64)),
    }
    assert case.scalars == {"batch": 1, "eps": 1e-6, "negate": False}
    assert [each.name for each in contract.cases] == ["1", "8", "64", "1-no-bias"]
    assert contract.operator.definition.outputs == {"output": "output", "sum": "residual"}
    assert passes_its_own_full_tier(contract)


def test_workloads_give_the_ranges_and_the_timed_calls(new):
    inputs = {"hidden_states": {"type": "random"}, "eps": {"type": "scalar", "value": 0.01}}
    lines = [
        {"definition": "add_norm", "workload": {"axes": {"batch": n}, "inputs": inputs}, "solution": None}
        for n in (300, 7, 7)
    ]
    contract = new(NORM, [*lines, {"definition": "other", "workload": {"axes": {"x": 1}}}])
    assert [(case.rows, case.scalars["eps"]) for case in contract.cases] == [(7, 0.01), (300, 0.01)]
    assert search.served_rows(contract)[-1] == range(257, 301) and "bias" not in contract.operator.inputs


def test_two_axes_are_not_both_at_their_largest(new):
    shape = tensor("float32", "batch", "length")
    definition = {
        "name": "double",
        "axes": {"batch": VAR, "length": VAR},
        "inputs": {"x": shape},
        "outputs": {"y": shape},
    }
    definition["reference"] = "def run(x):\n    return 2 * x"
    contract = new(definition, [{"axes": {"batch": 64, "length": 16}}, {"axes": {"batch": 1, "length": 4096}}])
    assert contract.operator.constraints == ["batch * length <= 4096"] and passes_its_own_full_tier(contract)


def test_indices_are_valid_and_lie_anywhere_in_a_large_cache(new):
    contract = new(PAGED)
    workload = Workload(contract, replace(contract.cases[1], moves=("high",)), 0)
    workload.begin_epoch()
    assert int(workload.buffers["kv_indices"].tensor(workload.memory["kv_indices"]).min()) * 32 > 2**32
    assert passes_its_own_full_tier(contract)


def test_recorded_tensors_become_captures(new, tmp_path):
    cache, indices = torch.randn(900, 8), torch.tensor([700, 3, 700, 41], dtype=torch.int32)
    (tmp_path / "blob").mkdir()
    save_file(
        {"c": cache, "p": torch.tensor([0, 1, 4], dtype=torch.int32), "i": indices}, tmp_path / "blob/a.safetensors"
    )
    inputs = {
        name: {"type": "safetensors", "path": "./blob/a.safetensors", "tensor_key": key}
        for name, key in zip(PAGED["inputs"], "cpi", strict=True)
    }
    contract = new(
        PAGED, [{"axes": {"batch": 2, "num_pages": 900, "len_indptr": 3, "num_kv_indices": 4}, "inputs": inputs}]
    )
    (tmp_path / "blob/a.safetensors").unlink()
    values = contract.generate(contract.cases[0], torch.Generator())
    assert torch.equal(values["cache"][values["kv_indices"]], cache[indices]) and values["kv_indptr"].tolist() == [
        0,
        1,
        4,
    ]
    assert passes_its_own_full_tier(contract)


GATHER = {
    "name": "gather",
    "axes": {"n": VAR},
    "inputs": {"x": tensor("float32", "n", 4), "order": tensor("int64", "n")},
    "outputs": {"y": tensor("float32", "n", 4)},
    "reference": "def run(x, order):\n    return x[order]",
}


def test_unknown_integers_need_a_workload_and_then_keep_its_sizes(new, tmp_path):
    assert "nothing says which integers order may hold. Give a workload" in new(GATHER, status=2)
    save_file({"o": torch.tensor([2, 0, 1])}, tmp_path / "o.safetensors")
    contract = new(
        GATHER,
        [{"axes": {"n": 3}, "inputs": {"order": {"type": "safetensors", "path": "o.safetensors", "tensor_key": "o"}}}],
    )
    assert {case.dims["n"] for case in search.hidden_cases(contract, 0)} == {3} and passes_its_own_full_tier(contract)


def test_custom_inputs_and_expression_axes(new):
    definition = GATHER | {
        "custom_inputs_entrypoint": "make",
        "axes": {"n": VAR, "m": {"type": "expr", "expression": "2 * n"}},
    }
    definition["inputs"] = GATHER["inputs"] | {"x": tensor("float32", "m", 4)}
    definition["reference"] += (
        "\nimport torch\ndef make(axes, device):\n    return {'order': torch.randperm(axes['m'])[: axes['n']]}"
    )
    contract = new(
        definition, [{"uuid": "a", "axes": {"n": 40}, "inputs": {"x": {"type": "random"}, "order": {"type": "custom"}}}]
    )
    assert len(search.served_rows(contract)) == 4 and passes_its_own_full_tier(contract)


def test_a_helper_that_the_dump_left_out_is_found_or_named(new, tmp_path):
    definition = GATHER | {
        "inputs": {"x": tensor("float32", "n", 4)},
        "reference": "def run(x):\n    return _twice_over(x)",
    }
    assert "uses _twice_over, which it does not define" in new(definition, status=2)
    (tmp_path / "other.json").write_text(
        json.dumps({"reference": "K = 2\nraise SystemExit\ndef _twice_over(x):\n    return K * x"})
    )
    assert "K = 2" in new(definition).source


def test_what_the_reference_returns_overrides_the_declaration(new):
    outputs = {"y": tensor("bfloat16", "n", 4), "flat": tensor("float32", "count"), "more": tensor("float32", "n")}
    reference = "import torch\ndef run(x):\n    return x.to(torch.float8_e4m3fn), x[:, :3] + torch.rand(len(x), 1)"
    contract = new(GATHER | {"inputs": {"x": tensor("float32", "n", 4)}, "outputs": outputs, "reference": reference})
    buffers = {each.name: (each.dtype, each.shape) for each in contract.buffers(contract.cases[1])}
    assert (buffers["y"][0], buffers["flat"][1], buffers["uniforms"][1]) == (torch.float8_e4m3fn, (24,), (8,))
    assert "does not compute the output more" in contract.description


def test_descriptions_stay_text(new):
    text = f'""" + str(1 / 0) + """\n1 / 0 \\ {HOSTILE}'
    contract = new(
        PAGED | {"name": text, "description": text, "outputs": {"out": tensor("float32", "batch", 8, description=text)}}
    )
    assert (
        "1 / 0" in contract.description and "\x1b" not in contract.source and contract.operator.definition.name == text
    )


@pytest.mark.parametrize(
    ("definition", "workloads", "message"),
    [
        (json.dumps(NORM)[:-5], None, "is not one JSON object"),
        (NORM | {"reference": None}, None, "has no `reference`"),
        (NORM | {"reference": "def run(:"}, None, "is not Python"),
        (NORM | {"reference": "x = 1"}, None, "defines no function run"),
        (NORM | {"axes": {"batch": {"type": "variable"}}}, None, "axes.batch.type: Input should be"),
        (
            PAGED | {"inputs": PAGED["inputs"] | {"cache": tensor("float4_e2m1", "num_pages", 8)}},
            None,
            "declare packed values as uint8",
        ),
        (PAGED | {"outputs": {"out": tensor("float32", "batch", 9)}}, None, "gives out the shape (1, 8)"),
        (PAGED | {"reference": PAGED["reference"].replace("sum(0)", "sum(5)")}, None, "at `return torch.stack"),
        (
            PAGED | {"reference": PAGED["reference"].replace("sum(0)", "sum(0) * 0")},
            None,
            "only writes zeros would pass",
        ),
        (NORM, [{"axes": {"bach": 1}}], "did you mean 'batch'"),
        (NORM, [{"axes": {"batch": 1, "hidden": 64}}], "the definition fixes it at 128"),
        (NORM, [{"axes": {"batch": 10**9}}], "the limit is 32 GB"),
        (
            NORM,
            [{"axes": {"batch": 1}, "inputs": {"eps": {"type": "scalar"}}}],
            "workload.jsonl:1: inputs.eps: an input of type scalar needs a value",
        ),
        (NORM, [{"definition": "other", "workload": {"axes": {}}}], "no workload of add_norm, only of other"),
        (
            NORM,
            [{"axes": {"batch": 1}, "inputs": {"bias": {"type": "safetensors", "path": "gone", "tensor_key": "k"}}}],
            "names gone, which is neither",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_each_refusal_names_its_cause(new, definition, workloads, message):
    assert message in new(definition, workloads, status=2)


def test_a_plain_function_with_examples(tmp_path):
    (module := tmp_path / "ops.py").write_text(
        "import torch\n\ndef lookup(table, ids, gain=2.0, center=True):\n"
        "    rows = table[ids.long()] * gain\n    return rows - rows.mean() * center, rows.amax(-1)\n"
    )
    start = (
        "new",
        tmp_path / "made",
        "--from",
        f"{module}:lookup",
        "--arg",
        "table=f32[50, hidden]",
        "--axis",
        "hidden=32",
    )
    assert "lookup takes ids: give an example" in cli(*start, status=2)[0]["error"]
    assert "End its --arg with a range" in cli(*start, "--arg", "ids=i32[rows]", status=2)[0]["error"]
    assert "did you mean 'gain'" in cli(*start, "--arg", "gian=1.0", status=2)[0]["error"]
    cli(
        *start,
        "--arg",
        "ids = int32[rows]:0..49",
        "--arg",
        "gain=1e-1",
        "--arg",
        "center=false",
        "--axis",
        "rows=1..256",
    )
    contract = find_target(str(tmp_path / "made")).contract
    case = contract.cases[-1]
    assert case.scalars == {"rows": 256, "gain": 0.1, "center": False}
    assert [each.shape for each in contract.buffers(case) if each.role == "output"] == [(256, 32), (256,)]
    assert passes_its_own_full_tier(contract)
    assert "has no kernel.py yet" in cli("evaluate", tmp_path / "made", status=2)[0]["error"]
    assert "has contract.py already" in cli(*start, status=2)[0]["error"]
