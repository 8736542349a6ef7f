"""Upstream's own step, as its runtime launches it."""

from support import cli


def test_both_sides_have_every_launch(tmp_path):
    report, _ = cli("step", "--tp", 8, "--drafts", 2, "--context", 256, "--gpu", "gb300", "--out", tmp_path)
    ours, theirs = (
        {(each["part"], each["name"]): each for each in report[side]["launches"]} for side in ("ours", "upstream")
    )
    calls = {name: each["calls"] for (part, name), each in theirs.items() if part == "layers"}
    assert (calls["kda_decode: KdaSplit"], calls["mla_decode: MlaQuery"], calls["moe_experts: ExpertsKernel"]) == (
        69,
        24,
        92,
    )
    assert any("Prefetch" in name and each["stream"] for (_, name), each in theirs.items())
    around = [
        {key: (each["calls"], each["assumed"]) for key, each in side.items() if key[0] != "layers"}
        for side in (ours, theirs)
    ]
    assert around[0]["drafter: head and Markov steps", "markov"] == (1, False)
    assert around[1]["drafter: head and Markov steps", "Markov steps: markov_shard_step"] == (2, False)
    assert all(around[1][key] == each for key, each in around[0].items() if key in around[1])
    for side in (report["ours"], report["upstream"]):
        assert (
            report["floor_ms"] < side["low_ms"] < side["ms"] < side["high_ms"]
            and 0 < side["assumed_ms"] < side["ms"] / 10
        )
        assert list(side["by_experts"].values()) == sorted(side["by_experts"].values())
