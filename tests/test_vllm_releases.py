import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from warpsmith import vllm_releases
from warpsmith.errors import InputError
from warpsmith.targets import upstream


def test_the_releases_that_are_accepted_are_those_that_the_rig_installs():
    files = Path(__file__).with_name("vllm").glob("requirements*.txt")
    installed = {version for file in files for version in re.findall(r"(?m)^vllm==(.*)", file.read_text())}
    assert installed == set(vllm_releases.TESTED)


@pytest.mark.parametrize(
    ("version", "accepted"),
    [("0.34.0", False), ("0.35.0", True), ("0.36.0", True), ("0.36.0+cu129", True), ("0.36.1", False)],
)
def test_the_wheel_and_the_baselines_take_the_same_releases(tmp_path, version, accepted):
    assert (version in Requirement(vllm_releases.REQUIREMENT).specifier) == accepted
    (python := tmp_path / "python").write_text(f"#!/bin/sh\necho {version} 1 2\n")
    python.chmod(0o755)
    if accepted:
        assert upstream.versions(python).startswith(version)
    else:
        with pytest.raises(InputError, match=f"has vLLM {version}, and the adapters are for 0.35.0 or 0.36.0"):
            upstream.versions(python)
