import json
import subprocess
import sys
import sysconfig
import zipfile
from operator import itemgetter
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import cli

from warpsmith.errors import InputError
from warpsmith.export import selection
from warpsmith.export.exporter import Exporter
from warpsmith.export.runtime.deployment import DecodeStep, default_rows
from warpsmith.models.kimi_k3.config import K3Config
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import DENSE_UP, KDA_BLOCK, LAYER_STEPS, MOE_BLOCK, WHOLE_LAYERS
from warpsmith.models.kimi_k3.deployment.speculation import SPECULATIVE
from warpsmith.runs.store import Run
from warpsmith.targets.target import find_target


@pytest.fixture
def export(model, tmp_path):
    def run(*arguments, rows="1,8", out="out", status=0):
        options = ["--out", tmp_path / out, "--model-config", model, "--rows", rows, "--estimate"]
        result, _ = cli("export", *arguments, *options, status=status)
        assert not status or not list((tmp_path / out).glob("*")), "a refused export leaves nothing"
        return result["error"] if status else result

    return run


def measure(run_folder, name, us, problems=(), codes=("",)):
    with Run(run_folder) as run:
        timing = {"case": "1x4-add", "us": us, "floor_us": 0.1, "source": "measured", "hardware": "gb300"}
        run.record(
            "measured",
            ranking=[
                {"id": name, "us": us, "problems": problems, "timings": [timing | {"code": code} for code in codes]}
            ],
        )


@pytest.mark.slow
def test_the_best_approved_kernel_of_each_bucket(export, run_folder):
    assert "no approved candidate" in export(run_folder, "--allow-estimated", status=2)
    for name in ("c1", "c2"):
        cli("review", run_folder, "--approve", name, "--note", "fine")
    assert "--allow-estimated" in export(run_folder, status=2)
    assert "is a run for gb300" in export(run_folder, "--gpu", "h100", status=2)
    result = export(run_folder, "--allow-estimated")
    manifest = result["manifest"]
    assert [(k["origin"][:2], k["buckets"], k["approval"]["note"], k["ran_on_gpu"]) for k in manifest["kernels"]] == [
        ("c2", ["1"], "fine", False),
        ("c1", ["2-8"], "fine", False),
    ]
    assert [(v["verdict"], v["time"]["source"], v["config"]["cluster"]) for v in manifest["variants"]] == [
        ("pass", "estimated", 7)
    ] * 4
    assert export(run_folder, "--allow-estimated")["wheel"] == result["wheel"]

    # A measurement outranks any estimate, and a failure on the GPU outranks an approval.
    measure(run_folder, "c1", 99.0)
    assert "has run on a GPU, but not its variant 1x0-first" in export(run_folder, out="none", status=2)
    manifest = export(run_folder, "--allow-estimated", out="measured")["manifest"]
    [kernel], codes = manifest["kernels"], [Path(variant["bundle"]).stem for variant in manifest["variants"]]
    assert (kernel["origin"][:2], kernel["ran_on_gpu"], kernel["verdict"]["timings"][0]["us"]) == ("c1", False, 99)
    measure(run_folder, "c1", 99.0, codes=codes[:2])
    variants = export(run_folder, "--allow-estimated", out="measured")["manifest"]["variants"]
    assert [variant["ran_on_gpu"] for variant in variants] == [True, True, False, False]
    assert export(run_folder, rows="1", out="measured")["manifest"]["kernels"][0]["ran_on_gpu"]
    measure(run_folder, "c1", 99.0, ["wrong numbers"])
    cli("review", run_folder, "--reject", "c2")
    assert "c1 is approved, but it failed on the GPU" in export(run_folder, out="none", status=2)


@pytest.mark.slow
def test_a_variant_that_no_case_of_the_run_had_must_pass_too(export, run_folder, model, tmp_path):
    with Run(run_folder) as run:
        start = run.candidate(run.start)
        wrong = type(start)(start.kernel.replace("denominator, cfg.hidden)", "denominator, 7168)"), start.space)
        run.add_verdict(run.add(wrong, run.start, "a model", "Fold the width"), run.start.verdicts["quick"])
    cli("review", run_folder, "--approve", "c4")
    (narrow := tmp_path / "narrow.json").write_bytes(model.read_bytes().replace(b"7168", b"512"))
    options = ["--out", tmp_path / "out", "--model-config", narrow, "--rows", 1, "--estimate", "--allow-estimated"]
    assert "stops at the numerics gate" in cli("export", run_folder, *options, status=1)[0]["error"]
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_built_in_set_stands_alone_and_regresses_against_itself(export, tmp_path):
    wheel = Path(export("--allow-estimated", "--target", "attn_res", "--gpu", "gb300")["wheel"])
    assert wheel.name.endswith("-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"warpsmith_vllm"}
    assert not list(site.glob("*/source/**/*.py")) and list(site.glob("*/source/*/kernel.py.txt"))
    code = "import sys; sys.path += sys.argv[1:]; import warpsmith_vllm.export.runtime.dispatcher"
    subprocess.run([sys.executable, "-ISc", code, site, sysconfig.get_path("purelib")], check=True)

    fewer = Path(export("--allow-estimated", "--target", "attn_res", "--gpu", "gb300", rows="1", out="fewer")["wheel"])
    assert cli("regress", fewer, wheel.parent, "--estimate")[0]["verdict"] == "pass"
    result, _ = cli("regress", wheel, fewer, "--estimate", "--junit", tmp_path / "junit.xml", status=1)
    assert [row["case"] for row in result["cases"] if row["status"] == "dropped"] == ["8x0-first", "8x1-fresh"]
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure[@type='dropped']")) == 2

    package = site / "warpsmith_vllm"
    bundle, manifest = next(package.glob("bundles/*")), package / "manifest.json"
    for path, content, cause in [
        (bundle, b"PK", "edited or truncated"),
        (bundle, None, "is missing"),
        (manifest, manifest.read_bytes().replace(b'"estimated"', b'"measured"'), "was edited"),
        (manifest, manifest.read_bytes()[:500], "is truncated"),
    ]:
        path.write_bytes(content) if content else path.unlink()
        message = cli("regress", package, wheel, status=2)[0]["error"]
        assert str(path) in message and cause in message
    wheel.write_bytes(wheel.read_bytes()[:5000])
    assert f"{wheel} is not a whole wheel" in cli("regress", wheel, wheel, status=2)[0]["error"]


def test_bad_input(export, model, tmp_path):
    assert "8 heads do not divide among 3 ranks" in export("--tp", 3, status=2)
    assert "from 1 to 64" in export(rows="1,65", status=2)
    assert "did you mean 'attn_res'" in export("--target", "attnres", status=2)
    assert "it is missing" in export(tmp_path / "nowhere", status=2)
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 4096}))
    assert "not a Kimi K3 model" in cli("export", "--out", tmp_path, "--model-config", tmp_path, status=2)[0]["error"]


def test_a_coupled_kernel_brings_the_other_steps_and_needs_k3s_sizes(export):
    deployment = Deployment(gpu="gb300", arch="sm_103a", tp=8, drafts=0, rows=(8,), model=K3Config())
    chosen = selection.completed(selection.built_in(["moe_experts"]), deployment)
    assert sorted(each.target for each in chosen) == sorted(LAYER_STEPS)
    assert [each.target for each in selection.completed(selection.built_in(["projection"]), deployment)] == [
        "projection"
    ]
    assert "moe_experts: num_experts is None, not 896" in export("--target", "moe_experts", status=2)


@pytest.mark.parametrize(
    ("backend", "targets"),
    [("stock", ["attn_res", "kda_decode"]), ("latency_specialized", [*LAYER_STEPS, MOE_BLOCK, DENSE_UP, *SPECULATIVE])],
)
def test_a_backend_gets_only_the_kernels_that_it_can_run(backend, targets, tmp_path, monkeypatch):
    def refuse(_, contenders, *__):
        raise InputError(" ".join(each.target for each in contenders))

    monkeypatch.setattr(Exporter, "export", refuse)
    options = "export", "--out", tmp_path, "--tp", 16, "--drafts", 7, "--estimate", "--backend", backend
    assert cli(*options, status=2)[0]["error"].split() == targets
    [other] = {"attn_res", "projection"} - {*targets}
    assert "can run none of these" in cli(*options, "--target", other, status=2)[0]["error"]


@pytest.mark.parametrize("tp", [8, 16])
def test_the_layers_call_what_the_contracts_describe(tp):
    deployment = Deployment(gpu="gb300", arch="sm_103a", tp=tp, drafts=7, rows=(8,), model=K3Config())
    assert deployment.fitting_targets() == (["attn_res", *LAYER_STEPS, MOE_BLOCK, DENSE_UP, *SPECULATIVE], "")
    counts = [len(deployment.variants(name)) for name in (*LAYER_STEPS, *WHOLE_LAYERS)]
    assert counts == [4, 2, 2, 16, 1, 1, 15, 30, 30]
    contracts = {name: find_target(name).contract for name in (*LAYER_STEPS, *WHOLE_LAYERS)}
    for layer in (1, 3, 11, 12, 92):
        *steps, (whole, dims) = calls = deployment.layer_calls(layer, DecodeStep(1, 8)).items()
        assert list(contracts[whole].parts(contracts[whole].cases_for(dims, 0)[0]).values()) == steps
        for name, dims in calls:
            cases = contracts[name].cases_for(dims, 0)
            assert cases[0].timed and all(case.dims == dims for case in cases)


def test_kda_block_is_exported_for_one_request_at_tp16():
    deployment = Deployment(gpu="gb300", arch="sm_103a", tp=16, drafts=7, rows=(8, 16), model=K3Config())
    [dims], contract = deployment.variants(KDA_BLOCK), find_target(KDA_BLOCK).contract
    steps = deployment.launched(1, DecodeStep(1, 8), [MOE_BLOCK])
    assert list(contract.parts(contract.cases_for(dims, 0)[0]).values()) == list(steps.items())
    assert not deployment.misfits(KDA_BLOCK) and MOE_BLOCK in deployment.companions([KDA_BLOCK])
    [misfit] = deployment.model_copy(update={"tp": 8}).misfits(KDA_BLOCK)
    assert misfit == "kda_block: it needs 6 heads on a rank, as at TP16, not 12"


def test_moe_block_spares_the_coupled_kernels_its_rows():
    deployment = Deployment(gpu="gb300", arch="sm_103a", tp=16, drafts=7, rows=(8, 16), model=K3Config())
    exported = [each.target for each in selection.completed(selection.built_in([MOE_BLOCK]), deployment)]
    rows = {name: [dims["rows"] for dims in deployment.variants_among(name, exported)] for name in exported}
    assert (rows[MOE_BLOCK], rows["moe_experts"], set(rows["moe_tail"])) == ([8], [16], {16})
    assert rows["oproj_allreduce"].count(8) == 2, "for the dense layer's attention and MLP"
    [dims], contract = deployment.variants(MOE_BLOCK), find_target(MOE_BLOCK).contract
    assert all(case.dims == dims for case in contract.cases_for(dims, 0))
    place_of = itemgetter("num_blocks", "has_prefix", "saves")
    places = [place_of(deployment.place(layer)) for layer in (1, 11, 12, 83, 92)]
    assert places == [(1, 1, 0), (1, 1, 1), (2, 0, 0), (7, 1, 1), (8, 1, 0)]


def test_k3s_variants():
    assert default_rows(0, "sm_103a")[:12] == (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20)  # tests/vllm has the rest
    deployment = Deployment(gpu="gb300", arch="sm_103a", tp=16, drafts=7, rows=(8,), model=K3Config())
    assert [tuple(dims.values()) for dims in deployment.variants("kda_decode")] == [(6, 8, 1, 8), (6, 1, 8, 8)]
    calls = {(d["num_blocks"], d["write_index"], d["has_delta"]) for d in deployment.variants("attn_res")}
    writes = {(n, n, int(n > 0)) for n in range(8)}
    assert calls == writes | {(n, -1, has_delta) for n in range(1, 9) for has_delta in (0, 1)}
