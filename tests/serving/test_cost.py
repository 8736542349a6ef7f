import pytest
from support import cli
from support.serving import result, save_pair

from warpsmith.billing import PRICE_FILE, Usage, read_prices

SAME = ("--baseline-tps", 488, "--candidate-tps", 842, "--baseline-gpus", 16, "--candidate-gpus", 16)
PRICED = (*SAME, "--gpu-hour-price", 6)


def test_the_published_headline():
    found, shown = cli("cost", *PRICED)
    assert (round(found["speedup"], 2), round(found["cost_saving"], 2)) == (1.73, 0.42)
    assert all(text in shown for text in ("1.73x", "42% less", "34.2", "19.8"))
    assert found["baseline"]["dollars"] == pytest.approx(16 * 6 * 1e6 / 488 / 3600)


def test_twice_the_gpus_is_faster_and_dearer():
    rates = ("--baseline-tps", 223.7, "--candidate-tps", 403.2, "--baseline-gpus", 8, "--candidate-gpus", 16)
    found, shown = cli("cost", *rates)
    assert found["cost_saving"] == pytest.approx(1 - 2 * 223.7 / 403.2) and found["candidate"]["dollars"] is None
    assert "faster and dearer" in shown and "16 GPUs against 8" in shown


def test_prefill_is_not_sped_up_and_overheads_cost_both_sides():
    plain, _ = cli("cost", *PRICED)
    found, _ = cli(
        "cost", *PRICED, "--prefill-share", 0.4, "--utilisation", 0.5, "--retries", 0.1, "--operating-cost", 4
    )
    assert found["speedup"] == pytest.approx(1 / (0.4 + 0.6 * 488 / 842))
    assert found["decode_speedup"] == pytest.approx(plain["speedup"])
    assert found["baseline"]["dollars"] == pytest.approx(plain["baseline"]["dollars"] / 0.6 / 0.5 * 1.1 * 100 / 96)


def test_a_task_is_set_beside_the_apis():
    mix = (
        "--input-tokens",
        1000,
        "--cache-read-tokens",
        100_000,
        "--cache-write-1h-tokens",
        9000,
        "--output-tokens",
        4880,
    )
    found, shown = cli("cost", *PRICED, *mix, "--success-rate", 0.5, "--prefill-tps", 5000, "--api-tps", "Kimi-K3=61")
    own, _, k3, fast = found["tasks"]
    assert (own["seconds"], own["dollars"]) == pytest.approx((2 * (2 + 10), 2 * 12 * 96 / 3600))
    assert (k3["seconds"], k3["dollars"]) == pytest.approx((160, 2 * (0.003 + 0.03 + 0.054 + 0.0732)))
    assert fast["lower_bound"] and not k3["lower_bound"] and fast["seconds"] is None
    assert found["prices_date"] in shown and "kimi-k3-fast has no cache_write_1h price" in shown


def test_a_comparison_gives_rates_gpus_and_its_caveats(tmp_path):
    save_pair(tmp_path, result([100, 100], 4, "a", gpus=8), result([150, 150], 4, "b", gpus=16))
    found, shown = cli("cost", tmp_path, "--gpu-hour-price", 5, "--output-tokens", 1200)
    assert (found["baseline"]["tps"], found["speedup"], found["cost_saving"]) == pytest.approx((400, 1.5, -1 / 3))
    assert (found["tasks"][0]["seconds"], found["tasks"][0]["dollars"]) == pytest.approx((12, 3 * 40 / 3600))
    assert "GPU count 8 against 16" in shown


def test_an_edited_price_file_as_windows_saves_it(tmp_path):
    text = PRICE_FILE.read_text().replace("15.00", "10").replace("apis.kimi-k3]", "apis.Kimi-K3]")
    (path := tmp_path / "mes prix é.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_prices(path).of("moonshotai/kimi-k3").dollars(Usage(output=10**6)) == 10
    path.write_text(text.replace("cache_read = 0.45", "cache_reads = 0.45"))
    line = text[: text.index("cache_read = 0.45")].count("\n") + 1
    refusal, _ = cli("cost", *SAME, "--price-file", path, status=2)
    assert refusal["error"] == f"{path}:{line}: unknown key 'cache_reads'; did you mean 'cache_read'?"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (SAME[:2], "both --baseline-tps and --candidate-tps"),
        (SAME[:6], "--candidate-gpus too"),
        ((*SAME, "--retries", "inf"), "--retries cannot be inf"),
        ((*SAME, "--operating-cost", 3), "needs --gpu-hour-price"),
        ((*SAME, "--output-tokens", 5, "--api-tps", "kimi-k3=fast"), "tokens a second"),
        (("nowhere",), "not the folder of a comparison"),
    ],
)
def test_bad_input(arguments, words):
    assert words in cli("cost", *arguments, status=2)[0]["error"]
