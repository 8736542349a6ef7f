from functools import partial

import pytest
from rig.models import K3_LAYERS, write_config
from test_stock_path import active, gap, is_as_exact


def test_our_kda_core_is_swapped_into_upstreams_executor(bench):
    model = write_config(bench.folder("wide"), hidden=7168, heads=12, layers=2, dense_layers=2)
    site = bench.export(model, "--tp", 1, "--rows", "1,2")
    serve = partial(bench.serve, environment={"RIG_TORCH_ATTN_RES": "1"})
    upstream = serve(site, script="rig.specialized")
    ours = serve(site, {}, script="rig.specialized")
    assert active(ours) == {"kda_decode:1x1", "kda_decode:2x1"}
    assert "attn_res is off, this decode backend has no seam for it" in ours["log"]
    steps = ours["ranks"][0]["steps"]
    assert [(step["rows"], step["launches"]) for step in steps if not step["prefills"]] == [
        *[(3, {})] * 3,  # not exported, so upstream's own core runs
        (2, {"kda_decode:2x1": 1}),
        (1, {"kda_decode:1x1": 1}),
    ]
    assert not any(step["launches"] for step in steps if step["prefills"])
    assert is_as_exact(ours, upstream, serve(site._replace(packages=None), dtype="float32"))


# Rounding to FP8 magnifies any difference. With none of our kernels, noise of half a BF16 ulp in the input projections
# moves this model's log-probabilities by 0.23. Their spread is 1, and that is the size of a wrong layer's effect.
FP8_TOLERANCE = 0.5


def export_layers(bench, target):
    """A dense KDA layer, a KDA layer that saves a block and runs as `target`, and an MLA layer with `moe_block`."""
    sizes = {"intermediate_size": 4224, **K3_LAYERS}
    model = write_config(bench.folder("k3"), hidden=7168, heads=12, layers=3, dense_layers=1, **sizes)
    return bench.export(model, "--tp", 2, "--rows", 2, "--drafts", 1, "--target", target, full_verdicts=False)


@pytest.fixture(scope="module")
def layers(bench):
    return export_layers(bench, "kda_layer")


def serve_layers(bench, site, setting=None, *, miswired="", **options):
    environment = {"RIG_K3_LAYERS": "1", "RIG_MISWIRED": miswired}
    options |= {"tensor_parallel_size": 2, "block_size": 64}
    return bench.serve(site, setting, script="rig.specialized", environment=environment, **options)


def launches(result):
    assert result["ranks"][0]["steps"] == result["ranks"][1]["steps"]
    return [step["launches"] for step in result["ranks"][0]["steps"] if step["launches"]]


@pytest.fixture(scope="module")
def upstream(bench, layers):
    return serve_layers(bench, layers._replace(packages=None))


def test_our_layers_take_whole_steps(bench, layers, upstream):
    ours = serve_layers(bench, layers, {"targets": ["layers"]})
    assert active(ours, 0) == active(ours, 1) == {"layers:2x1"}, ours["ranks"][0]["outcomes"]
    assert launches(ours) == [{"layers:2x1": 5 + 1 + 3}]
    assert 0 < gap(ours, upstream) < FP8_TOLERANCE


def test_miswired_layers_lose_and_the_single_parts_stay(bench, layers, upstream):
    ours = serve_layers(bench, layers, {}, miswired="w_up")
    assert "layers is off, WRONG NUMBERS: rows 2x1 (its input of layer 2 is off" in ours["log"]
    assert launches(ours) == [{"projection:2": 3, "kda_decode:2x1": 2, "mla_decode:2x1": 1}]
    assert 0 < gap(ours, upstream) < FP8_TOLERANCE


@pytest.mark.parametrize("target", ["kda_layer", "kda_block"])
def test_our_layers_verify_drafts(bench, layers, upstream, target):
    site = layers if target == "kda_layer" else export_layers(bench, target)
    speculation = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 1}
    ours = serve_layers(bench, site, {"pin": ["layers:1x2"]}, speculative_config=speculation)
    assert {"layers:1x2": 9} in launches(ours) and 0 < gap(ours, upstream) < FP8_TOLERANCE
