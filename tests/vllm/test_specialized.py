from rig.models import write_config
from test_stock_path import TOLERANCE, active, gap


def test_our_kda_core_is_swapped_into_upstreams_executor(bench):
    model = write_config(bench.folder("wide"), hidden=7168, heads=12, layers=2, dense_layers=2)
    site = bench.export(model, "--tp", 1, "--rows", "1,2")
    upstream = bench.serve(site, script="rig.specialized")
    ours = bench.serve(site, {}, script="rig.specialized")
    assert active(ours) == {"kda_decode:1x1", "kda_decode:2x1"}
    assert "attn_res is off, this decode backend has no seam for it" in ours["log"]
    steps = ours["ranks"][0]["steps"]
    assert [(step["rows"], step["launches"]) for step in steps if not step["prefills"]] == [
        *[(3, {})] * 3,  # not exported, so upstream's own core runs
        (2, {"kda_decode:2x1": 1}),
        (1, {"kda_decode:1x1": 1}),
    ]
    assert not any(step["launches"] for step in steps if step["prefills"])
    assert 0 < gap(ours, upstream) < TOLERANCE
