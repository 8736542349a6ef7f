import json
import shutil
from dataclasses import replace

import pytest
from support.runs import make_run

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """One layer, so two variants for each row count."""
    linear = {"num_heads": 8, "head_dim": 128, "short_conv_kernel_size": 4}
    linear |= {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
    text = {"hidden_size": 7168, "num_hidden_layers": 1, "attn_res_block_size": 12, "rms_norm_eps": 1e-5}
    path = tmp_path_factory.mktemp("model") / "config.json"
    path.write_text(json.dumps({"text_config": text | {"linear_attn_config": linear}}), encoding="utf-8-sig")
    return path


@pytest.fixture(scope="session")
def _original(_isolated, tmp_path_factory):
    """Of attn_res: c1 is slower at one row, c2 at 2 to 8 rows, and c3 is wrong."""
    target = find_target("attn_res")
    start, slow = replace(target.candidate(), tuned={}), {"cluster": 1, "vectors": 4, "early_trigger": False}
    children = [(start.with_config("gb300", bucket, slow, "estimated"), "One block a row") for bucket in ("1", "2-8")]
    children.append((replace(start, kernel=start.kernel.replace("x * scale", "x * scale * 1.1")), "A larger scale"))
    with Evaluator(target, Options(GPUS["gb300"])) as evaluator:
        return make_run(tmp_path_factory.mktemp("run"), evaluator, start, children)


@pytest.fixture
def run_folder(_original, tmp_path):
    return shutil.copytree(_original, tmp_path / "run")
