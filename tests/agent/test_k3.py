"""`optimize k3`, with a decode step made of two small targets."""

import pytest
from support import RANK_SUM, ROW_NORM, cli
from support.fake_llm import ScriptedServer, call

from warpsmith.evaluators.step.plan import Call, Part, Plan
from warpsmith.targets.target import find_target


@pytest.fixture
def _small_step(monkeypatch):
    def part(folder, name):
        [case] = (each for each in find_target(str(folder)).contract.cases if each.name == name)
        return Part(name, [Call(str(folder), case)])

    small = Plan([part(RANK_SUM, "tp2"), part(ROW_NORM, "4-normal")], ["tp2"] + ["4-normal"] * 5)
    monkeypatch.setattr("warpsmith.models.kimi_k3.step.plan", lambda *_: small)


@pytest.mark.usefixtures("_small_step")
def test_the_largest_saving_goes_first_and_gets_most_of_the_budget(tmp_path):
    with ScriptedServer(*[[call("checkout", candidate="c0")]] * 20) as server:
        arguments = ["optimize", "K3", "--run-dir", tmp_path, "--model", "m", "--base-url", server.url, "--estimate"]
        result, shown = cli(*arguments, "--max-steps", 8, "--trials", 0)
        assert [run["target"] for run in result["runs"]] == ["row_norm", "rank_sum"] and "could save" in shown
        first, second = (run["spent"]["steps"] for run in result["runs"])
        assert first + second == len(server.requests) == 8 and first > second > 0
        again, _ = cli(*arguments, "--max-steps", 8, "--trials", 0)
        assert again["ranking"] == result["ranking"] and len(server.requests) == 8


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "note.txt").write_text("mine")
    assert "is not empty" in cli("optimize", "k3", "--run-dir", tmp_path, status=2)[0]["error"]
    assert "cannot go with k3" in cli("optimize", "k3", "--kernel", tmp_path / "note.txt", status=2)[0]["error"]
