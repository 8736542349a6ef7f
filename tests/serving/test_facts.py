"""The version of the weights that a launch command names."""

import pytest
from huggingface_hub import constants

from warpsmith.serving.ab.facts import _checkpoint

MAIN, OTHER = "a" * 40, "b" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (folder := tmp_path / "models--acme--tiny").mkdir()
    (folder / "refs").mkdir()
    for reference, commit, dtype in (("main", MAIN, "bfloat16"), ("v2", OTHER, "float16")):
        (folder / "refs" / reference).write_text(commit)
        (folder / "snapshots" / commit).mkdir(parents=True)
        (folder / "snapshots" / commit / "config.json").write_text(f'{{"dtype": "{dtype}"}}')
    return folder


def test_a_hub_model_has_the_commit_of_its_cached_revision(repository):
    assert _checkpoint("acme/tiny", None) == (MAIN, {"dtype": "bfloat16"})
    assert _checkpoint("acme/tiny", "v2") == _checkpoint("acme/tiny", OTHER) == (OTHER, {"dtype": "float16"})
    assert _checkpoint(str(repository / "snapshots" / MAIN), None)[0] == MAIN


@pytest.mark.parametrize(("model", "revision"), [("acme/other", None), ("acme/tiny", "v3"), ("/no/such/folder", None)])
def test_weights_that_are_not_here_have_no_version(repository, model, revision):
    assert _checkpoint(model, revision) == (None, {})
