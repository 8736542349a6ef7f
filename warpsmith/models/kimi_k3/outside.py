"""What a decode step launches besides its layers: as vLLM 0.35 does it, and with the plugin's seams around the layers.

vLLM's list follows v1/worker/gpu/model_runner.py, spec_decode/dflash/speculator.py, and the specialized decode's
drafter/. Ours follows the seams that vllm/speculation.py installs.
"""

from collections.abc import Sequence
from typing import Any

from warpsmith.evaluators.step.plan import Call, Part, Setting, Shared
from warpsmith.evaluators.timing.recipes import Recipe
from warpsmith.evaluators.timing.tape import Assumed
from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.models.kimi_k3 import shapes
from warpsmith.models.kimi_k3.config import K3Config
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.speculation import DRAFT_KEYS, DRAFT_LAYERS, MARKOV, VERIFY
from warpsmith.models.kimi_k3.shapes import ENTRY, HIDDEN, VOCABULARY
from warpsmith.targets.target import find_target

RECIPES = "warpsmith.models.kimi_k3.upstream.step"
DRAFT_LAYER = "drafter: layer"
_MOST_WARP_ROWS, _MOST_WARP_COLUMNS, _MOST_FUSED_ROWS = 32, 16384, 16  # beyond these, its drafter takes library kernels


def all_reduce(tp: int, rows: int) -> Assumed:
    """In one shot."""
    return Assumed(0, 1, 2 * rows * HIDDEN * tp)


def _small(*names: str) -> list[Shared]:
    return [Shared(name, Assumed(0)) for name in names]


def _run(name: str, assumed: Assumed, function: str, *arguments: Any, launches: int = 1) -> Shared:
    return Shared(name, assumed, Recipe(f"{RECIPES}.around", function, arguments), launches)


def _linear(name: str, rows: int, n: int, k: int) -> Shared:
    own = _run(name, Assumed(2 * n * k), "draft_linear", rows, n, k)
    return own if rows <= _MOST_WARP_ROWS and k <= _MOST_WARP_COLUMNS else own._replace(recipe=None)


def _embedding(tp: int, rows: int) -> Shared:
    return _run("embedding", Assumed(2 * rows * HIDDEN), "embedding", tp, rows)


def _calls(s: Setting, seam: str) -> list[Call]:
    """None in a step that the seam does not serve."""
    step = DecodeStep(s.requests, s.tokens)
    deployment = Deployment(gpu="", arch="", tp=s.tp, drafts=s.drafts, rows=(s.rows,), model=K3Config())
    calls = deployment.calls_of(seam, step) if step in deployment.steps_of(seam) else []
    return [Call(name, find_target(name).contract.cases_for(dims, 0)[0]) for name, dims in calls]


def _part(name: str, theirs: Sequence[Shared], ours: Sequence[Call | Shared]) -> Part:
    has_calls = any(isinstance(each, Call) for each in ours)
    return Part(name, ours, theirs=theirs) if has_calls else Part(name, theirs)


def attn_res(s: Setting, first: bool) -> Shared:
    return _run("AttnRes", Assumed(0), "attn_res", s.rows, first)


def dense_mlp(s: Setting) -> list[Shared]:
    weights = Assumed(2 * 3 * HIDDEN * shapes.DENSE_WIDTH // s.tp)
    return [
        _run("dense MLP", weights, "dense_mlp", s.tp, s.rows, launches=3),
        Shared("all-reduce", all_reduce(s.tp, s.rows)),
    ]


def before(s: Setting) -> list[Part]:
    inputs = _small(
        "positions and lengths", "input tokens", "block tables", "slot mappings", "KDA metadata", "MLA metadata"
    )
    inputs += _small("index mapping") * bool(s.drafts)
    embedding = [_embedding(s.tp, s.rows), Shared("all-reduce", all_reduce(s.tp, s.rows))]
    return [Part("inputs and embedding", inputs + embedding)]


def after(s: Setting) -> list[Part]:
    logits = 2 * s.rows * VOCABULARY
    head = [
        *_small("rows to sample"),
        Shared("head, by cuBLAS", Assumed(2 * HIDDEN * VOCABULARY // s.tp)),
        Shared("all-gather of logits, by NCCL's ring", Assumed(0, s.tp - 1, logits)),
        Shared("transpose of logits", Assumed(logits)),
    ]
    sample = Shared("Gumbel sampling", Assumed(logits), launches=3)
    if s.drafts:
        sample = _run("rejection sampling", Assumed(logits), "rejection", s.requests, s.drafts, launches=4)
    sampling = [Shared("sampling parameters", Assumed(logits)), sample, *_small("sampled counts", "request state")]
    ours = _calls(s, VERIFY)
    first = _part("head", head, ours[:1])._replace(after_graph=True)
    return [first, _part("sampling", sampling, [*ours[1:], sampling[-1]])]


def drafter(s: Setting) -> list[Part]:
    ours = _calls(s, DRAFT_LAYERS)
    return [
        _part(
            "drafter: context",
            _context(s) + _keys(s) + _draft_embedding(s),
            [*_context(s), *_calls(s, DRAFT_KEYS), *ours[:1]],
        ),
        _part(DRAFT_LAYER, _layer(s), ours[1:]),
        _part("drafter: head and Markov steps", _markov(s), _calls(s, MARKOV)),
    ]


def _context(s: Setting) -> list[Shared]:
    return [
        *_small("draft inputs", "tapped states"),
        _linear("context projection", s.rows, HIDDEN // s.tp, shapes.DRAFT_TAPS * HIDDEN),
        _run("all-gather", Assumed(0, 1, 2 * s.rows * HIDDEN), "gather_context", s.tp, s.rows),
        *_small("context norm", "context copy"),
    ]


def _keys(s: Setting) -> list[Shared]:
    return [
        _linear("context keys", s.rows, shapes.DRAFT_LAYERS * ENTRY, HIDDEN),
        *_small("latent transpose", "latent norm", "RoPE transpose", "positions", "RoPE", "cache insert"),
    ]


def _draft_embedding(s: Setting) -> list[Shared]:
    rows = s.requests * s.drafts
    fused = _run("all-reduce and norm", all_reduce(s.tp, rows), "reduce_and_norm", s.tp, rows)
    return [_embedding(s.tp, rows), fused if rows <= _MOST_FUSED_ROWS else fused._replace(recipe=None, launches=2)]


def _layer(s: Setting) -> list[Shared]:
    rows, heads, width = s.requests * s.drafts, shapes.DRAFT_HEADS // s.tp, shapes.DRAFT_WIDTH // s.tp
    reduce = Shared("all-reduce and norm", all_reduce(s.tp, rows))
    absorbed = Assumed(2 * heads * shapes.NOPE * shapes.KV_RANK)
    return [
        _linear("latent projection", rows, shapes.Q_RANK + ENTRY, HIDDEN),
        *_small("latent norms"),
        _linear("query projection", rows, heads * shapes.QUERY, shapes.Q_RANK),
        Shared("W_UK", absorbed),
        *_small("RoPE and cache insert"),
        Shared("attention", Assumed(s.requests * s.context * ENTRY), launches=2),
        Shared("W_UV", absorbed),
        _linear("output projection", rows, HIDDEN, heads * shapes.VALUE),
        reduce,
        _linear("gate and up", rows, 2 * width, HIDDEN),
        *_small("activation"),
        _linear("down", rows, HIDDEN, width),
        reduce,
    ]


def _markov(s: Setting) -> list[Shared]:
    rows, shard = s.requests * s.drafts, VOCABULARY // s.tp
    steps = Assumed(2 * shard * shapes.MARKOV_RANK, s.drafts + 1, 2 * rows * VOCABULARY)
    return [
        *_small("rows to sample"),
        _linear("head", rows, shard, HIDDEN),
        _run("Markov steps", steps, "markov", s.tp, s.requests, s.drafts, launches=4 * s.drafts + 3),
    ]
