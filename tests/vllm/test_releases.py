def test_a_release_that_is_not_tested_is_refused_with_those_that_are(bench, small):
    (info := bench.folder("other") / "vllm-0.35.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm\nVersion: 0.35.1\n")
    code = f"""import sys; sys.path.insert(0, {str(info.parent)!r})
from unittest.mock import MagicMock
from warpsmith_vllm.export.runtime.requirements import require
from warpsmith_vllm.models.kimi_k3.deployment import Deployment
require(MagicMock(additional_config={{"warpsmith": {{}}}}), Deployment, on_worker=False)"""
    assert "vLLM is 0.35.1, and this export is for 0.35.0 or 0.36.0" in bench.python(small.packages, "-c", code).stdout
