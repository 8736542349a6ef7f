import shutil
from xml.etree import ElementTree

import git
import pytest
from support import BARRIER, FASTER, cli, fake_gpu_environment, row_norm
from support.runs import make_run

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.runs import store
from warpsmith.targets.library import device_library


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
    assert statuses("HEAD", ".", "--all")["4-normal"] == "same"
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
    shutil.copy(device_library()["warpsmith.kernels.helpers"], helpers)
    commit(helpers, "threads_in_group=lanes", "threads_in_group=lanes // 2")
    assert set(statuses("HEAD~1", "HEAD", status=1).values()) == {"failed"}


@pytest.mark.parametrize("module", ["kernels.projection.kernel", "models.kimi_k3.device.sizes"])
def test_a_revision_is_compiled_with_its_own_version_of_what_it_imports(commit, target_folder, module):
    (imported := target_folder.parent / f"warpsmith/{module.replace('.', '/')}.py").parent.mkdir(parents=True)
    imported.write_text("SLAB = 64\n")
    commit(target_folder / "kernel.py", "\nfrom warp", f"\nfrom warpsmith.{module} import SLAB\nfrom warp")
    commit(target_folder / "kernel.py", "0.5 * cute", "32 / SLAB * cute")
    commit(imported, "SLAB = 64", "SLAB = 32")
    assert statuses("HEAD", "HEAD~1")["4-normal"] == "added"  # only the older one passes


def test_equal_sources_are_neither_compiled_nor_judged(commit, tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluator, "bundle", lambda *_: pytest.fail("it compiled"))
    result, shown = cli("regress", "HEAD", "HEAD", "--estimate", "--junit", tmp_path / "junit.xml")
    assert [row["status"] for row in result["cases"]] == ["unchanged"] * 5 and "5 cases" in shown
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//skipped")) == 5
    assert set(statuses("built-in", "built-in").values()) == {"unchanged"}


def test_only_what_differs_in_code_contract_or_gates_is_judged(commit, target_folder):
    def judged():
        return {case for case, status in statuses("HEAD~1", "HEAD", "--seed", 1).items() if status != "unchanged"}

    commit(target_folder / "kernel.py", "import cutlass\n", "# Lines move, and the PTX stays.\nimport cutlass\n")
    assert not judged()
    (tuned := target_folder / "tuned.json").write_text('{"gb300": {"9-32": {"config": {"warps": 4}}}}')
    commit()
    assert not judged(), "no case has that many rows"
    commit(target_folder / "contract.py", "def cases():\n    return [", "def cases():\n    return [make_case(9), ")
    assert {"4-normal", "9-normal"} <= judged()
    commit(tuned, '"warps": 4', '"warps": 8')
    assert "9-normal" in (cases := judged()) and "4-normal" not in cases
    (gates := target_folder.parent / "warpsmith/evaluators/gates.py").parent.mkdir(parents=True)
    gates.write_text("BOUND = 1\n")
    commit()
    commit(gates, "1", "2")
    assert {"4-normal", "9-normal"} <= judged()


def test_a_run_that_passed_weaker_gates_is_judged_again(evaluator, tmp_path, monkeypatch):
    run = make_run(tmp_path / "run", evaluator, row_norm(), [])
    assert set(statuses(run, run).values()) == {"unchanged"}
    monkeypatch.setattr(store, "GATES_VERSION", store.GATES_VERSION + 1)
    assert "unchanged" not in statuses(run, run).values()


@pytest.mark.processes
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
