"""`warpsmith check` and `pytest --warpsmith`, on the programs in suite/."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SUITE = Path(__file__).with_name("suite")
WORDS = {
    "barrier": "no barrier between",
    "bounds": "out-of-bounds access",
    "unknown": "does not know the CUDA call cudaMallocManaged",
    "streams": "on different streams",
}


def check(*arguments):
    command = [sys.executable, "-m", "warpsmith", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_safe_script_gets_its_arguments_and_its_gpu():
    done = check("--gpu", "h100", SUITE / "script.py", "safe", "--json")
    assert (done.returncode, done.stdout) == (0, "NVIDIA H100 (emulated) ['safe', '--json']\nclean: 1 launch\n"), (
        done.stderr
    )


def test_a_race_is_reported_at_its_lines():
    done = check("--json", SUITE / "script.py", "racy")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["launches"], result["status"]) == (1, "unsafe", 1, 0)
    [race] = [each for each in result["findings"] if each["kind"] == "race"]
    assert sorted(race["locations"]) == [[str(SUITE / "kernels.py"), line] for line in (13, 16)]


@pytest.mark.processes
@pytest.mark.parametrize(
    ("mode", "words"),
    [
        ("wrong", "clean: 1 launch; the script ended with status 1"),
        ("unknown", r"carried on.*cuMemAllocManaged.*incomplete: 1 launch"),
        ("killed", "ended before its launches had run.*incomplete"),
    ],
)
def test_what_is_no_pass(mode, words):
    done = check(SUITE / "script.py", mode)
    assert done.returncode == 1 and re.search(words, done.stdout, re.DOTALL), done.stdout + done.stderr


def test_a_missing_script_is_named(tmp_path):
    done = check(tmp_path / "nothing.py")
    assert done.returncode == 2 and "nothing.py is not a file" in done.stderr


def test_a_suite_fails_just_the_tests_that_have_findings(tmp_path):
    options = ["--warpsmith", "--config-file", "/dev/null", "--rootdir", tmp_path, "--confcutdir", SUITE]
    command = [sys.executable, "-m", "pytest", *options, "--junitxml", tmp_path / "report.xml", SUITE / "cases.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    assert len(cases) == (SUITE / "cases.py").read_text().count("def test_"), done.stdout
    for case in cases:
        problems = "".join(each.text or each.tag for each in case)
        if bad := re.match("test_bad_([a-z]+)", case.get("name")):
            assert WORDS[bad[1]] in problems, f"{case.get('name')}: {problems}"
        else:
            assert not problems, f"{case.get('name')}: {problems}"
