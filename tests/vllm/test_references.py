"""Our float64 references against vLLM's own Triton kernels, interpreted."""

import sys

import pytest
from conftest import HERE


@pytest.mark.parametrize("target", ["attn_res", "kda_decode"])
def test_vllms_kernels_agree_with_the_reference(bench, target):
    done = bench.module(HERE.parents[1], "rig.references", target)
    sys.stdout.write(done.stdout[-6000:])
    assert done.returncode == 0 and done.stdout.count(" agrees") >= 5
