"""One MLA layer of Kimi K3 on all the ranks, from its normed input to the next layer's.

It is kda_layer's chain with mla_decode as the step `attention`, over an FP8 cache.
It is timed at 8,192 tokens a request.
"""

from warpsmith.contracts.chain import Step
from warpsmith.models.kimi_k3.targets.kda_layer.contract import Layer
from warpsmith.models.kimi_k3.targets.mla_decode import contract as mla


def mla_attention(tp: int, requests: int, tokens: int, family: str) -> tuple[str, Step]:
    case = mla.make_case(tp, requests, tokens, 8192 if family == "normal" else 500, family)
    return f"mla-tp{tp}", Step("attention", mla, case, {"projected": "projection_out"})


_LAYER = Layer(mla_attention)
make_case, cases, hidden_case, buffers = _LAYER.make_case, _LAYER.cases, _LAYER.hidden_case, _LAYER.buffers
moved_bytes, generate, reference = _LAYER.moved_bytes, _LAYER.generate, _LAYER.reference
cases_for, parts, domain = _LAYER.cases_for, _LAYER.parts, _LAYER.domain
moved_bytes_after = _LAYER.moved_bytes_after
