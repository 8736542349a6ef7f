import shutil
from xml.etree import ElementTree

import git
import pytest
from support import BARRIER, FASTER, cli, fake_gpu_environment, row_norm
from support.runs import make_run

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import BUILT_IN, HELPERS


@pytest.fixture
def commit(target_folder, monkeypatch):
    """Commits the small target, with one file changed."""
    repo = git.Repo.init(target_folder.parent)
    monkeypatch.chdir(target_folder.parent)

    def run(path=None, old="", new=""):
        if path:
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))
        repo.git.add("--all")
        repo.index.commit("A change", author=(actor := git.Actor("test", "test@invalid")), committer=actor)

    run()
    return run


def statuses(*arguments, status=0):
    return {row["case"]: row["status"] for row in cli("regress", *arguments, "--estimate", status=status)[0]["cases"]}


def test_faster_and_slower(commit, target_folder, tmp_path):
    commit(target_folder / "kernel.py", *FASTER)
    assert statuses("HEAD~1", "HEAD:row_norm")["4-normal"] == "faster"
    assert statuses("HEAD", ".")["4-normal"] == "same"
    reports = ["--markdown", tmp_path / "report.md", "--junit", tmp_path / "junit.xml"]
    assert statuses("HEAD", "HEAD~1", *reports, status=1)["4-normal"] == "slower"
    assert "# REGRESSION" in (text := (tmp_path / "report.md").read_text()) and "estimated on gb300" in text
    [suite] = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures"), suite[0][0].get("type")) == ("5", "1", "slower")
    assert statuses("HEAD", "HEAD~1", "--tolerance", 100)["4-normal"] == "same"
    assert len({cli("regress", "HEAD", "HEAD", "--estimate")[0]["seed"] for _ in range(2)}) == 2


def test_a_failed_gate_and_a_dropped_case(commit, target_folder):
    commit(target_folder / "contract.py", ', make_case(4, 0, "scaled", quick=True, epochs=2)', "")
    assert statuses("HEAD~1", "HEAD", status=1)["4-scaled"] == "dropped"
    commit(target_folder / "kernel.py", BARRIER, "")
    assert set(statuses("HEAD~1", "HEAD", status=1).values()) == {"failed"}
    assert statuses("HEAD", "HEAD~1")["4-normal"] == "added"
    shutil.copytree(target_folder, target_folder.with_name("other"))
    assert statuses(".", "row_norm", status=1)["all"] == "dropped"


def test_a_revision_is_compiled_with_its_own_helpers(commit, target_folder):
    (helpers := target_folder.parent / "warpsmith/kernels/helpers.py").parent.mkdir(parents=True)
    shutil.copy(HELPERS, helpers)
    commit(helpers, "threads_in_group=lanes", "threads_in_group=lanes // 2")
    assert set(statuses("HEAD~1", "HEAD", status=1).values()) == {"failed"}


def test_a_revision_is_compiled_with_its_own_version_of_an_imported_kernel(commit, target_folder):
    (imported := target_folder.parent / "warpsmith/kernels/projection/kernel.py").parent.mkdir(parents=True)
    shutil.copy(BUILT_IN / "projection/kernel.py", imported)
    commit(
        target_folder / "kernel.py",
        "\nfrom warp",
        "\nfrom warpsmith.models.kimi_k3.targets.moe_tail.kernel import gemm\nfrom warp",
    )
    commit(target_folder / "kernel.py", "0.5 * cute", "32 / gemm.SLAB * cute")
    commit(imported, "SLAB = 64", "SLAB = 32")
    assert statuses("HEAD", "HEAD~1")["4-normal"] == "added"  # only the older one passes


def test_unlike_times_are_refused_and_measured_ones_compared(evaluator, target_folder, tmp_path, monkeypatch):
    def run_on(name, gpu, **options):
        with Evaluator(evaluator.target, Options(GPUS[gpu], **options)) as other:
            return make_run(tmp_path / name, other, row_norm(), [])

    estimated, elsewhere = run_on("estimated", "gb300"), run_on("elsewhere", "h100")
    assert "one GPU cannot be compared" in cli("regress", estimated, elsewhere, status=2)[0]["error"]
    assert "no git revision" in cli("regress", estimated, tmp_path / "nothing", status=2)[0]["error"]
    with monkeypatch.context() as patch:
        for name, value in fake_gpu_environment().items():
            patch.setenv(name, value)
        measured = run_on("measured", "gb300", measure=True)
        assert "cannot be compared with estimated" in cli("regress", estimated, measured, status=2)[0]["error"]
        # The double's clock counts instructions, so more warps are slower.
        (space := target_folder / "space.toml").write_text(space.read_text().replace("default = 2", "default = 8"))
        result, _ = cli("regress", measured, target_folder, status=1)
        assert (result["source"], result["cases"][0]["status"]) == ("measured", "slower")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "no gb300 is here" in cli("regress", measured, measured, status=2)[0]["error"]
