"""Upstream's own host classes under `warpsmith check`. benchmarks/upstream_kernels.py runs all the cases."""

import pytest
from upstream_kernels import run_driver

from warpsmith.targets.upstream import vllm_python


@pytest.mark.parametrize(
    ("driver", "case"), [("mla_core", "mla_core"), ("moe_front", "moe_front"), ("drafter", "markov_sharded")]
)
def test_matches_its_reference_with_no_error(driver, case):
    [result] = run_driver(driver, [case], vllm_python(), threads=1)
    assert result["outcome"] == "matched", result["reason"]
    assert result["lines"] and {finding["severity"] for finding in result["findings"]} <= {"advisory"}
