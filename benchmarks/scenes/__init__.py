"""Kernels with made-up inputs and a float64 reference, ready to emulate. Tests and benchmarks share them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from scenes import experts, one_rank, ranks, targets
from scenes.stage import Stage
from warpsmith.contracts import Case
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3.shapes import HIDDEN
from warpsmith.models.kimi_k3.targets.mla_decode import contract as mla
from warpsmith.models.kimi_k3.targets.moe_front import contract as front
from warpsmith.models.kimi_k3.targets.moe_tail import contract as tail
from warpsmith.models.kimi_k3.targets.oproj_allreduce import contract as oproj

Scene = Callable[[Stage], None]
ALL_PADDING = replace(mla.make_case(16, 1, 2, 320), drawn={"lengths": torch.zeros(1)})
UPSTREAM: dict[str, Scene] = {
    "attn_res": partial(targets.play, name="attn_res", case="1x4-add", upstream=True),
    "attn_res_mailbox": one_rank.attn_res_mailbox,
    "kda_1_row": partial(targets.play, name="kda_decode", case="tp8-1x1", upstream=True),
    "kda_unsettled": partial(targets.play, name="kda_decode", case="tp8-1x1", upstream=True, settled=False),
    "kda_verify": partial(targets.play, name="kda_decode", case="tp16-1x8", upstream=True),
    "kda_padding": partial(targets.play, name="kda_decode", case="tp16-4x8-mixed", upstream=True),
    "projection_warp": partial(one_rank.projection, rows=2, n=256, cluster=False),
    "projection_cluster": partial(one_rank.projection, rows=32, n=256, cluster=True),
    "mla_query_1_row": partial(one_rank.mla_query, rows=1),
    "mla_query_16_rows": partial(one_rank.mla_query, rows=16),
    "mla_value": one_rank.mla_value,
    "experts_1_row": partial(experts.routed, rows=1, blocks=136),
    "experts_1_row_few_blocks": partial(experts.routed, rows=1, blocks=16),
    "experts_4_rows": partial(experts.routed, rows=4, blocks=12),
    "oproj_tp8": partial(ranks.oproj, tp=8, rows=1, epochs=3),
    "moe_tail_tp8": partial(ranks.moe_tail, rows=1, epochs=4),
    "moe_tail_2_rows": partial(ranks.moe_tail, rows=2, epochs=2),
    "quack_rmsnorm": partial(one_rank.quack, softmax=False, width=HIDDEN),
    "quack_rmsnorm_cluster": partial(one_rank.quack, softmax=False, width=1 << 16),
    "quack_softmax": partial(one_rank.quack, softmax=True, width=HIDDEN),
    "quack_softmax_cluster": partial(one_rank.quack, softmax=True, width=1 << 16),
}
OURS: dict[str, Scene] = {
    "our_attn_res": partial(targets.play, name="attn_res", case="1x4-add"),
    "our_cancelling": partial(targets.play, name="attn_res", case="4x4-add-cancelling"),
    "our_kda_split": partial(targets.play, name="kda_decode", case="tp16-1x8"),
    "our_kda_whole": partial(targets.play, name="kda_decode", case="tp8-8x1"),
    "our_projection": partial(targets.play, name="projection", case=Case("", {"rows": 9, "n": 64, "k": HIDDEN})),
    "our_unsplit": partial(targets.play, name="projection", case=Case("", {"rows": 9, "n": 64, "k": HIDDEN}), split=1),
    "our_idle_block": partial(targets.play, name="projection", case=Case("", {"rows": 1, "n": 64, "k": HIDDEN})),
    "our_one_shot": partial(targets.play, name="oproj_allreduce", case=oproj.make_case(2, 1, epochs=3)),
    "our_two_shot": partial(targets.play, name="oproj_allreduce", case=oproj.make_case(2, 1, epochs=3), one_shot_kb=0),
    "our_moe_front": partial(targets.play, name="moe_front", case=front.make_case(2, 1, "ties", epochs=3)),
    "our_front_rows": partial(targets.play, name="moe_front", case=front.make_case(2, 16), split=1),
    "our_moe_experts": partial(targets.play, name="moe_experts", case="tp16-1"),
    "our_experts_rows": partial(targets.play, name="moe_experts", case="tp16-11-mixed"),
    "our_hopper_experts": partial(targets.play, name="moe_experts", case="tp16-1", gpu=GPUS["h100"]),
    "our_moe_tail": partial(targets.play, name="moe_tail", case=tail.make_case(2, 1, epochs=3)),
    "our_tail_two_shot": partial(targets.play, name="moe_tail", case=tail.make_case(2, 1, epochs=3), one_shot_kb=0),
    "our_mla": partial(targets.play, name="mla_decode", case=mla.make_case(16, 1, 2, 512), min_tiles=4),
    "our_mla_widened": partial(targets.play, name="mla_decode", case=mla.make_case(16, 1, 2, 320, fp8=0), min_tiles=4),
    "our_mla_new_page": partial(targets.play, name="mla_decode", case=mla.make_case(16, 1, 2, 64)),
    "our_mla_new_widened": partial(targets.play, name="mla_decode", case=mla.make_case(16, 1, 2, 64, fp8=0)),
    "our_mla_padding": partial(targets.play, name="mla_decode", case=ALL_PADDING),
}
