"""No speed or cost stands for a server that answers otherwise than the baseline."""

import json
import random

import pytest
from support import cli
from support.fake_server import FakeServer
from support.serving import flag, launch_line, result, save_pair, starts

from warpsmith.serving.ab import bench
from warpsmith.serving.ab.results import Request

SMALL = (
    "--preset",
    "agent",
    "--input-tokens",
    64,
    "--output-tokens",
    4,
    "--turns",
    1,
    "--concurrency",
    1,
    "--repeats",
    1,
)


def model(noise=0.0, spoil=lambda question, index, likeliest: likeliest, choose=max):
    """Its log-probabilities depend on the question and the position. At every eighth, the likeliest two tie."""

    def position(question, index):
        rng = random.Random(f"{question} {index}")
        values = [-0.7, -0.701] if index % 8 == 3 else [-0.1, -2.5]
        likeliest = {f" w{rng.getrandbits(30)}": each + random.gauss(0, noise) for each in (*values, -5, -6, -7)}
        likeliest = spoil(question, index, likeliest)
        return choose(likeliest, key=likeliest.get), likeliest

    return position


def garbage_where(condition):
    return model(spoil=lambda question, index, right: {"!": -0.1, "?": -3.0} if condition(question, index) else right)


def compared(tmp_path, *options, status, baseline=None, **candidate):
    with FakeServer() as a, FakeServer(step=0.0005) as b:
        vars(a).update(baseline or {})
        vars(b).update(candidate)
        found, _ = cli("compare", a.url, b.url, *SMALL, *options, "--out", tmp_path, status=status)
    return found["loads"][0]


def test_garbage_fails_compare_regress_and_cost(tmp_path):
    load = compared(tmp_path, word="GARBAGE", status=1)
    assert (
        load["speedups"] == {}
        and "QUALITY of candidate FAILS" in load["headline"]
        and "as fast" not in load["headline"]
    )
    [row] = cli("regress", tmp_path, status=1)[0]["cases"]
    assert (row["case"], row["status"]) == ("quality", "failed")
    assert "QUALITY" in cli("cost", tmp_path, status=1)[0]["error"]
    cli("compare", tmp_path, status=1)


@pytest.mark.parametrize(
    ("own_noise", "candidate", "verdict"),
    [
        (0, model(0.02), "pass"),
        (0.2, model(0.3), "pass"),
        (0, model(0.3), "fail"),
        (0, garbage_where(lambda question, index: index > 0), "fail"),
        (0, garbage_where(lambda question, index: "Question 7." in question and index == 30), "fail"),
        (0, model(choose=min), "fail"),
    ],
    ids=["other rounding", "a noisy baseline", "much noise", "only the prefill", "one wrong token", "the sampler"],
)
def test_log_probabilities_are_held_to_the_baselines_own_noise(tmp_path, own_noise, candidate, verdict):
    load = compared(tmp_path, baseline={"position": model(own_noise)}, position=candidate, status=verdict == "fail")
    assert load["quality"]["verdict"] == verdict


@pytest.mark.parametrize(("forced", "verdict"), [(-2.01, "pass"), (-2.5, "fail")])
def test_forced_tokens(tmp_path, forced, verdict):
    quality = compared(tmp_path, baseline={"forced": -2.0}, forced=forced, status=verdict == "fail")["quality"]
    assert quality["verdict"] == verdict and "forced tokens" in quality["detail"]


def test_with_no_log_probabilities_a_late_difference_passes_and_a_random_baseline_shows_nothing(tmp_path):
    def late(question, index):
        return " ok" if index < 24 else " so", None

    def random_words(question, index):
        return str(random.random())[2:], None

    assert compared(tmp_path / "late", position=late, status=0)["quality"]["verdict"] == "pass"
    assert "NOT CHECKED" in compared(tmp_path / "random", baseline={"position": random_words}, status=0)["headline"]
    assert "NOT CHECKED" in compared(tmp_path / "waived", "--skip-quality", word="other", status=0)["headline"]


def test_synthetic_acceptance_is_left_out_of_the_pass_that_checks_quality(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "find_vllm", lambda: None)
    monkeypatch.setattr(bench, "play", lambda *_: [Request(task=0, first_token=1, latency=2, output_tokens=9)])
    options = ("--serve", launch_line(diary := tmp_path / "diary"), "--repeats", 1, "--out", tmp_path / "out")
    [load] = cli("compare", "stock", "ours", *options)[0]["loads"]
    configs = [flag(argv, "--speculative-config") for argv in starts(diary)]
    assert ["synthetic" in json.dumps(config) for config in configs] == [True, False] * 2
    assert load["quality"]["verdict"] == "pass" and {config["num_speculative_tokens"] for config in configs} == {7}


def test_the_first_format_is_judged_by_its_timed_replies(tmp_path):
    sides = [result([100, 100], name=name) for name in ("good", "GARBAGE")]
    for side in sides:
        side.loads = [side.loads[0].model_copy(update={"kind": "prompts"})]
        for run in side.runs:
            run.requests[0].text = side.name * 9
    for file in save_pair(tmp_path, *sides).iterdir():
        fields = json.loads(file.read_text())
        del fields["answers"], fields["facts"]["plugin"]
        file.write_text(json.dumps(fields | {"format": 1}))
    assert cli("regress", tmp_path, status=1)[0]["cases"][0]["case"] == "quality"
