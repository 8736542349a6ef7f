import json

import pytest
from support import cli
from support.fake_server import FakeServer, scrape_text
from support.serving import flag, launch_line, result, starts

from warpsmith.errors import InputError
from warpsmith.evaluators.evaluator import Options
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3.model import MODEL
from warpsmith.search_spaces.drafts import Goal, best_of, search
from warpsmith.serving.draft import acceptance
from warpsmith.serving.draft.kernel_times import KernelSteps
from warpsmith.serving.draft.plan import FILE, make_plan
from warpsmith.serving.draft.step_times import Drafter

RATES = [0.8, 0.6, 0.45, 0.3, 0.2, 0.12, 0.05]
SCRAPE = scrape_text([800, 600, 450], [1000] * 3, 1000)


def linear(shape):
    """Milliseconds by rows, and a drafter that runs even when it is off. The stock forward takes 3 more."""
    return 4 + 0.1 * shape.rows + 0.3 * bool(shape.block) + 3 * shape.is_off if shape.rows <= 64 else None


def test_one_count_serves_the_batches_that_gain_and_is_off_for_the_rest():
    goal = Goal({1: 10, 4: 1, 30: 1})
    choices = search(goal, RATES, linear)
    best = best_of(choices)
    by_hand = {
        k: 10 * (1 + sum(RATES[:k])) / (4.4 + 0.1 * k) + (1 + sum(RATES[:k])) / (4.7 + 0.4 * k) + 1 / 10.3
        for k in range(3, 8)
    }
    assert best.block == max(by_hand, key=by_hand.get) == 6 and best.tps == pytest.approx(1e3 * by_hand[6] / 12)
    plan = make_plan(
        goal, {"method": "dspark"}, choices, best, source="estimated", synthetic_acceptance=False, inputs={}
    )
    assert plan.speculative_config["num_speculative_tokens_per_batch_size"] == [[1, 4, 6], [5, 30, 0]]
    assert plan.compilation_config["decode_cudagraph_capture_request_sizes"][:7] == [1, 2, 4, 8, 16, 30, 32]
    assert plan.rows == [7, 14, 28] and [point.fast_path for point in best.points] == [True, True, False]


def test_the_objective_and_the_bounds_move_the_choice():
    batches = {1: 5, 16: 1}
    assert (
        best_of(search(Goal(batches), RATES, linear)).block
        > best_of(search(Goal(batches, "total"), RATES, linear)).block
    )
    assert best_of(search(Goal({1: 1}, max_step_ms=4.65), RATES, linear)).block == 2
    assert best_of(search(Goal({1: 1}, max_token_ms=1), RATES, linear)) is None


def test_stock_may_use_a_count_for_each_range():
    best = best_of(search(Goal({1: 1, 64: 1}, backend="stock"), RATES, lambda shape: 4 + 0.02 * shape.rows))
    assert [point.drafts for point in best.points] == [7, 3]


def rates_of(tmp_path, text, earlier=None):
    (tmp_path / "now").write_bytes(text if isinstance(text, bytes) else text.encode())
    (tmp_path / "then").write_text(earlier or "")
    return acceptance.from_metrics(str(tmp_path / "now"), earlier and tmp_path / "then", 0, "").rates


def test_acceptance_by_position(tmp_path):
    assert rates_of(tmp_path, SCRAPE.replace("\n", "\r\n\r\n").encode("utf-8-sig")) == [0.8, 0.6, 0.45]
    assert rates_of(tmp_path, SCRAPE + scrape_text([400, 200, 150], [1000] * 3, 1000, engine=1)) == [0.6, 0.4, 0.3]
    assert rates_of(tmp_path, SCRAPE, scrape_text([500, 400, 350], [500] * 3, 500)) == [0.6, 0.4, 0.2]
    # Under a schedule, few drafts or none reach the last positions.
    assert rates_of(tmp_path, scrape_text([800, 50, 9, 0], [1000, 100, 10, 0], 1000)) == [0.8, 0.5]


@pytest.mark.parametrize(
    ("text", "earlier", "words"),
    [
        ("", None, "an empty scrape"),
        ("up 1\n", None, "no vLLM metrics"),
        ("<html><body>Not found", None, "now:1: not a line"),
        (scrape_text([], [], 0), None, "no counters of speculative decoding"),
        (scrape_text([0, 0], [0, 0], 0), None, "counts 0 drafts"),
        (SCRAPE[: SCRAPE.index("} 450") + 4], None, "cut short"),
        (SCRAPE + SCRAPE, None, "appears twice"),
        (SCRAPE + scrape_text([1], [1], 1, "other", 1), None, "mixes the models"),
        (SCRAPE.replace("} 600", "} NaN"), None, "cannot be nan"),
        (SCRAPE, scrape_text([900, 700, 500], [2000] * 3, 2000), "were reset"),
        (SCRAPE, scrape_text([8, 6, 4], [10] * 3, 10, started=0.5), "were reset"),
    ],
)
def test_a_bad_scrape_is_refused(tmp_path, text, earlier, words):
    with pytest.raises(InputError, match=words):
        rates_of(tmp_path, text, earlier)


@pytest.fixture
def measured(tmp_path):
    """Steps of 5, 6, 7 and 7.1 ms at 0, 2, 3 and 7 drafts."""
    steps = {0: 5, 2: 6, 3: 7, 7: 7.1}
    for drafts, ms in steps.items():
        result([1e3 * (1 + drafts / 2) / ms], drafts=drafts, length=1 + drafts / 2).save(tmp_path / f"{drafts}.json")
    return [word for drafts in steps for word in ("--measured", tmp_path / f"{drafts}.json")] + ["--out", tmp_path]


def test_measured_steps_with_the_users_acceptance(tmp_path, measured):
    with FakeServer() as server:
        server.accepted, server.verified, server.verifies = [800, 600, 450], [1000] * 3, 1000
        plan, shown = cli("draft", "--metrics", server.url + "/metrics", *measured)
    assert plan["speculative_config"] == {
        "method": "dspark",
        "model": "Inferact/Kimi-K3-DSpark",
        "num_speculative_tokens": 3,
    }
    assert (plan["tps"], plan["speedup"]) == pytest.approx((2850 / 7, 2.85 * 5 / 7))
    assert [trial["block"] for trial in plan["trials"] if trial["tps"]] == [0, 2, 3]  # 7 is timed, but not covered
    assert "covers 3 positions" in shown and server.url in shown and "SYNTHETIC" not in shown


def test_a_range_with_drafts_off_is_timed_as_the_stock_forward(tmp_path):
    def plan(*more):
        runs = [result([200]), result([125], 32), result([500], 1, drafts=3, length=3), *more]
        for index, each in enumerate(runs):
            each.save(tmp_path / f"{index}.json")
        measured = [word for index in range(len(runs)) for word in ("--measured", tmp_path / f"{index}.json")]
        options = ("--batch-sizes", "1,32", "--drafter-ms", 1, "--out", tmp_path / "out")
        return cli("draft", "--acceptance-length", 3, *measured, *options)[0]

    assert plan()["drafts"] == 0  # the 8 ms of batch 32 are the fast path's, which a schedule would lose
    best = plan(result([80], 32, name="stock"))["best"]
    assert [(p["drafts"], p["step_ms"], p["fast_path"]) for p in best["points"]] == [
        (3, pytest.approx(6), True),
        (0, pytest.approx(12.5 + 1), False),
    ]


def test_known_step_times(tmp_path):
    plan, shown = cli("draft", "--acceptance-length", 6, "--step-ms", 7.13, "--out", tmp_path)
    assert (round(plan["tps"]), plan["speedup"]) == (842, None) and "ASSUMED" in shown
    plan, _ = cli("draft", "--acceptance-length", 6, "--step-ms", "0=5, 3=6, 7=7.5 ms", "--out", tmp_path)
    assert (plan["drafts"], plan["speedup"]) == (7, pytest.approx(4))


def test_a_synthetic_length_is_labelled_everywhere_and_never_configured(tmp_path, measured):
    plan, shown = cli("draft", "--acceptance-length", 6, *measured)
    assert plan["drafts"] == 7 and plan["synthetic_acceptance"] and "synthetic" not in plan["arguments"]
    assert all("SYNTHETIC" in text for text in (shown, *((tmp_path / f).read_text() for f in (FILE, "draft.html"))))


def test_it_says_when_no_speculation_is_best(measured):
    plan, shown = cli("draft", "--acceptance-length", 1.1, *measured)
    assert plan["speculative_config"] is None and "No speculation is best" in shown
    assert (
        "over the latency bound" in cli("draft", "--acceptance-length", 2, *measured, "--max-token-ms", 1, status=1)[1]
    )


@pytest.mark.slow
def test_the_evaluator_gives_steps_and_tiles_and_the_export_takes_them(tmp_path):
    said = []
    steps = KernelSteps(MODEL, Options(GPUS["gb300"]), 16, 1024, Drafter(0.01), said.append, {}, ["kda_decode"])
    goal = Goal({1: 1}, max_drafts=3)
    choices, tiles = steps.choose(goal, RATES, tmp_path / "studies.log", tile_trials=2)
    best = best_of(choices)
    assert best.block == 3 and set(tiles) == {0, 2, 3} and set(tiles[3]["kda_decode"]) == {"2-8"}
    assert said[0] == "Timing kda_decode (1 of 1) at 4 shapes"
    assert (
        0.1 + 69 * 2e-3 < choices[0].points[0].step_ms < best.points[0].step_ms - 0.01 < 0.2 + 69 * 5e-3
    )  # with the head

    tiles[3]["kda_decode"]["2-8"]["config"]["warps"] = 4  # not the default, so that it shows below
    fields = {"source": "estimated", "synthetic_acceptance": True, "inputs": {}, "gpu": "gb300", "tp": 16}
    plan = make_plan(goal, {"method": "dspark"}, choices, best, tiles=tiles[3], **fields)
    (tmp_path / FILE).write_text(plan.model_dump_json())
    export = ("export", "--out", tmp_path, "--draft-plan", tmp_path, "--target", "kda_decode", "--allow-estimated")
    assert "is for tp = 16" in cli(*export, "--tp", 8, status=2)[0]["error"]
    found, shown = cli(*export, "--rows", 4)
    manifest = found["manifest"]
    assert (
        manifest["draft"]["speculative_config"] == plan.speculative_config and manifest["draft"]["synthetic_acceptance"]
    )
    assert [(each["dims"]["tokens"], each["config"]["warps"]) for each in manifest["variants"]] == [(1, 4), (4, 4)]
    assert manifest["deployment"]["drafts"] == 3 and plan.arguments in shown and "SYNTHETIC" in shown


@pytest.fixture
def live(tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\n")
    line = launch_line(tmp_path / "diary", "-tp", 8, "--refuse-drafts", 1)
    return "draft", "--live", line, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "out", "--max-drafts", 2


@pytest.mark.processes
def test_live_trials_search_the_sampling_options_and_resume(tmp_path, live):
    first, _ = cli(*live, "--output-tokens", 150, "--gpu-hours", 5, "--trials", 3)
    plan, _ = cli(*live, "--output-tokens", 150, "--gpu-hours", 5)
    assert plan["trials"][:3] == first["trials"] and len(plan["trials"]) == 1 + 2 * 4
    assert all("out of memory" in trial["problem"] for trial in plan["trials"] if trial["block"] == 1)
    configs = [flag(argv, "--speculative-config") for argv in starts(tmp_path / "diary")]
    assert configs[0] is None and len({json.dumps(config) for config in configs}) == len(configs) == 5
    assert plan["speculative_config"] in configs and plan["source"] == "measured" and plan["gpu_hours"] > 0
    lengths = {
        t["options"]["rejection_sample_method"]: t["points"][0]["tokens_a_step"]
        for t in plan["trials"]
        if t["block"] == 2
    }
    assert lengths == pytest.approx({"standard": 1.96, "block": 2.44}, abs=0.2)


def test_the_live_budget_ends_a_trial(tmp_path, live):
    refusal, _ = cli(*live, "--output-tokens", 10**5, "--gpu-hours", 8 * 5 / 3600, status=1)
    assert "ran out during a trial" in refusal["error"] and len(starts(tmp_path / "diary")) == 1
    refusal, _ = cli(*live, "--output-tokens", 10**5, "--gpu-hours", 8 * 6 / 3600, status=1)
    assert "another trial would pass" in refusal["error"] and len(starts(tmp_path / "diary")) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "acceptance comes from one of"),
        (("--acceptance-length", 9), "from 1 to 8"),
        (("--acceptance-length", 3, "--max-drafts", 8), "at most 7 drafts"),
        (("--acceptance-length", 3, "--batch-sizes", "1,1"), "different sizes"),
        (("--acceptance-length", 3, "--batch-sizes", "128"), "leaves the fast path"),
        (("--acceptance-length", 3, "--backend", "stock"), "--measured or --live"),
        (("--acceptance-length", 3, "--speculative-config", '{"method": "ngram"}'), "only dspark"),
        (("--acceptance-length", 3, "--step-ms", "7,1"), "must be milliseconds"),
        (("--acceptance-length", 3, "--step-ms", "3=6,1x3=7"), "twice"),
        (("--acceptance-length", 3, "--step-ms", 7, "--drafter-ms", 1), "gives whole steps"),
        (("--acceptance-length", 3, "--live", "x serve"), "needs --gpu-hours"),
    ],
)
def test_bad_usage(tmp_path, arguments, words):
    assert words in cli("draft", *arguments, "--out", tmp_path, status=2)[0]["error"]
