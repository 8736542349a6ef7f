"""Kimi K3's decode step, for `warpsmith step`. evaluators/step/plan.py says what each function is for."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from warpsmith.contracts.spec import Case
from warpsmith.errors import InputError
from warpsmith.evaluators.step.plan import Baseline, Call, Part, Plan, Setting, Shared
from warpsmith.evaluators.timing.recipes import Recipe
from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.models.kimi_k3 import outside, shapes
from warpsmith.models.kimi_k3.config import K3Config
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import (
    COUPLED,
    DENSE_UP,
    EXPERTS,
    KDA_BLOCK,
    MLA,
    MLA_LAYER,
    MOE_BLOCK,
    PROJECTION,
    WHOLE_LAYERS,
    layer_targets,
)
from warpsmith.models.kimi_k3.deployment.speculation import SPECULATIVE
from warpsmith.models.kimi_k3.inputs import touched
from warpsmith.models.kimi_k3.shapes import TOP
from warpsmith.targets.target import find_target

_MOST_DRAFTS, _MOST_CONTEXT = 7, 1 << 20
_MOE, _MOST_RECORDED_EXPERTS = ("moe_front", EXPERTS, "moe_tail"), 128  # beyond it, one MoE stands for all
# The six kinds of layer, each with one that is of that kind. A layer prefetches the next one's weights, so that counts.
_DENSE, _SECOND, _KDA, _BEFORE_MLA, _MLA, _LAST = _KINDS = (
    "dense layer",
    "second layer",
    "KDA layer",
    "KDA layer before MLA",
    "MLA layer",
    "last layer",
)
_PERIOD = _SECOND, _KDA, _BEFORE_MLA, _MLA  # three KDA layers and an MLA layer
_EXAMPLES = 0, 37, 37, 37, 39, 39  # with the typical number of saved blocks


def expert_counts(setting: Setting) -> list[int]:
    """Half, three quarters and all of what independent rows would touch. The tokens of one verify share more."""
    if setting.tp not in (8, 16):
        raise InputError(f"our kernels and upstream's need TP8 or TP16, not TP{setting.tp}")
    if setting.drafts > _MOST_DRAFTS or setting.rows > shapes.MAX_ROWS:
        raise InputError(
            f"{setting.requests} x {setting.tokens} tokens leave the fast path, which takes {_MOST_DRAFTS} drafts and "
            f"{shapes.MAX_ROWS} rows at most"
        )
    if not setting.tokens <= setting.context <= _MOST_CONTEXT:
        raise InputError(f"the context must be from {setting.tokens} to {_MOST_CONTEXT:,} tokens")
    return sorted({max(TOP, round(share * touched(setting.rows))) for share in (0.5, 0.75, 1)})


def plan(setting: Setting, experts: int, chosen: Collection[str] = ()) -> Plan:
    layers = [
        Part(name, _layer(setting, index, experts, chosen), "layers")
        for name, index in zip(_KINDS, _EXAMPLES, strict=True)
    ]
    before, after, drafter = (
        outside.before(setting),
        outside.after(setting),
        outside.drafter(setting) if setting.drafts else [],
    )
    order = [part.name for part in before] + [_kind(index) for index in range(shapes.NUM_LAYERS)]
    for part in after + drafter:
        order += [part.name] * (shapes.DRAFT_LAYERS if part.name == outside.DRAFT_LAYER else 1)
    kinds = [[name, "mla" if name in (_MLA, _LAST) else "kda", "dense" if name == _DENSE else "moe"] for name in _KINDS]
    lender = _KDA if experts > _MOST_RECORDED_EXPERTS else ""
    recipe = _layers(setting, kinds, [experts if lender in ("", name) else TOP for name in _KINDS])
    parts = [*before, *layers, *after, *drafter]
    return Plan(parts, order, recipe, [part.name for part in drafter], lender, _MOE, _PERIOD)


def baseline(target: str, case: Case) -> Baseline | None:
    dims, rows = case.dims, case.dims["rows"]
    if target == PROJECTION:
        return Baseline(
            Recipe(f"{outside.RECIPES}.layers", "projection", (rows, dims["n"], dims["k"])), roles=[PROJECTION]
        )
    if target == DENSE_UP:
        half = shapes.DENSE_WIDTH // dims["width"], rows, False
        return Baseline(Recipe(f"{outside.RECIPES}.around", "dense_mlp", half), roles=[DENSE_UP])
    if target == MLA:
        shape = shapes.HEADS // dims["heads"], dims["requests"], dims["tokens"], case.scalars["pages"] * shapes.PAGE
        return Baseline(Recipe(f"{outside.RECIPES}.layers", "attention", shape), roles=[MLA]) if dims["fp8"] else None
    tp = shapes.EXPERT_WIDTH // dims["width"] if target == EXPERTS else case.ranks
    if tp not in (8, 16) or target in SPECULATIVE:
        return None
    # A MoE's launches depend on the rows alone, so its targets share a layer's recording.
    tokens = dims.get("tokens", _MOST_DRAFTS + 1 if rows % (_MOST_DRAFTS + 1) == 0 else 1)
    context = case.scalars["attention_pages"] * shapes.PAGE if target == MLA_LAYER else Setting().context
    kinds = [[name, "mla" if target == MLA_LAYER else "kda", "moe"] for name in ("before", "timed", "after")]
    recipe = _layers(Setting(tp, tokens - 1, rows // tokens, context), kinds, [TOP, touched(rows), TOP])
    roles = () if target in (KDA_BLOCK, *WHOLE_LAYERS) else COUPLED if target == MOE_BLOCK else [target]
    return Baseline(recipe, "timed", roles)


def _kind(layer: int) -> str:
    kda = K3Config().kda_layers or ()
    if layer + 1 not in kda:
        return _LAST if layer + 1 == shapes.NUM_LAYERS else _MLA
    return _KINDS[layer] if layer < 2 else _KDA if layer + 2 in kda else _BEFORE_MLA


def _layers(setting: Setting, kinds: list[list[str]], experts: list[int]) -> Recipe:
    shape = setting.tp, setting.requests, setting.tokens, setting.context
    return Recipe(f"{outside.RECIPES}.layers", "layers", (*shape, tuple(map(tuple, kinds)), tuple(experts)))


def _layer(setting: Setting, index: int, experts: int, chosen: Collection[str]) -> list[Call | Shared]:
    """As vllm/chain.py launches it."""
    deployment = Deployment(gpu="", arch="", tp=setting.tp, drafts=setting.drafts, rows=(), model=K3Config())
    available, step = [*chosen, *layer_targets(chosen)], DecodeStep(setting.requests, setting.tokens)
    calls = deployment.launched(index, step, available)
    own = [Call(name, _case(name, dims, setting, experts)) for name, dims in calls.items()]
    if index:
        return [*own]
    if DENSE_UP in available:
        mlp = deployment.dense_calls(index, step).items()
        return [outside.attn_res(setting, True), *own, *(Call(n, _case(n, dims, setting, experts)) for n, dims in mlp)]
    return [outside.attn_res(setting, True), *own, *outside.dense_mlp(setting), outside.attn_res(setting, False)]


def _case(target: str, dims: Mapping[str, int], setting: Setting, experts: int) -> Case:
    case, pages = find_target(target).contract.cases_for(dims, 0)[0], math.ceil(setting.context / shapes.PAGE)
    if target == MLA:
        return replace(case, name=f"{case.name.rpartition('-')[0]}-{setting.context}", scalars={"pages": pages})
    if target == EXPERTS:
        return replace(
            case, name=f"{case.name}-{experts}", drawn={"ids": torch.tensor(shapes.routes(setting.rows, experts))}
        )
    if target in (MOE_BLOCK, KDA_BLOCK):  # they have the typical number of saved blocks
        name = "allowed" if target == MOE_BLOCK else "block_allowed"
        return replace(case, name=f"{case.name}-{experts}", drawn={name: torch.tensor(experts)})
    if target not in WHOLE_LAYERS:
        return case
    # Its own router picks, from so many that about `experts` are touched.
    allowed = min(range(TOP, shapes.EXPERTS + 1), key=lambda n: abs(n * (1 - (1 - TOP / n) ** setting.rows) - experts))
    scalars = {name: pages if name == "attention_pages" else value for name, value in case.scalars.items()}
    drawn = {"allowed": torch.tensor(allowed)}
    return replace(case, name=f"{case.name}-{setting.context}-{experts}", scalars=scalars, drawn=drawn)
