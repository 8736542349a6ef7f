"""The end of the MoE, in two launches that overlap, with two hops between the ranks on the path.

The first adds each row's 16 experts, and sends that part of the latent to every rank, or with two shots to the rank
that owns the column. The shared expert's partial sums go to the ranks that own their columns, off the path. The stages
of device/tail.py do the rest.
"""

from typing import NamedTuple, Protocol

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.helpers import load
from warpsmith.kernels.mailbox import Mailbox, send
from warpsmith.kernels.tma import prefetch_share
from warpsmith.models.kimi_k3.device import residual, tail
from warpsmith.models.kimi_k3.shapes import HIDDEN, LATENT, MAX_ROWS, TOP


class Config(residual.Config, Protocol):
    ranks: int
    one_shot_kb: int
    early_weights: bool


class Parts(NamedTuple):
    routed: Pointer
    shares: Pointer
    shared: Pointer


def two_shot(cfg: Config) -> bool:
    fits = (cfg.ranks + 1) * cfg.rows <= cfg.ranks * MAX_ROWS  # every rank's part, and then their sum
    return not fits or cfg.ranks * cfg.rows * LATENT * 2 > cfg.one_shot_kb * 1024


@cute.jit
def launch(
    routed: Pointer,
    shares: Pointer,
    shared: Pointer,
    latent_norm: Pointer,
    w_up: Pointer,
    counters: Pointer,
    prefix: Pointer,
    blocks: Pointer,
    norm_weight: Pointer,
    qk_weight: Pointer,
    output_weight: Pointer,
    out: Pointer,
    latents: Pointer,
    latents_multicast: Pointer,
    latents_peers: Pointer,
    sums: Pointer,
    sums_multicast: Pointer,
    sums_peers: Pointer,
    rank: Int64,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    latent_mail = Mailbox(latents, latents_multicast, latents_peers, rank)
    g = tail.Operands(latent_norm, w_up, counters, latent_mail, Mailbox(sums, sums_multicast, sums_peers, rank))
    plan = tail.make_plan(cfg.rows, cfg.ranks, two_shot(cfg))
    moe_tail(Parts(routed, shares, shared), g, plan, cfg.early_weights).launch(**tail.launch_options(stream))
    weights = norm_weight, qk_weight, output_weight
    after = residual.Operands(prefix, prefix, blocks, *weights, out, residual.place_of(cfg))
    add_and_mix(after, sums, plan).launch(**residual.launch_options(cfg.rows, stream))


@cute.kernel
def add_and_mix(g: residual.Operands, sums: Pointer, plan: Constexpr[tail.Plan]) -> None:
    """It polls in place of the PDL wait."""
    tail.add_and_mix(g, residual.set_up(g), sums, cute.arch.block_idx()[1], plan)
    cute.arch.griddepcontrol_wait()  # so that the end of this launch stands for the one before too


@cute.kernel
def moe_tail(parts: Parts, g: tail.Operands, plan: Constexpr[tail.Plan], early_weights: Constexpr[bool]) -> None:
    s = tail.set_up(plan)
    if const_expr(early_weights) and cute.arch.thread_idx()[0] == 0:
        prefetch_share(g.w_up, plan.owned * LATENT, tail.CLUSTERS, tail.SPLIT)
    send_parts(parts, g.latents, g.sums, plan)
    # The first hop hides its loads. Any earlier, the experts' results could queue behind them.
    tail.project_up(g, s, plan)


@cute.jit
def send_parts(g: Parts, latent_mail: Mailbox, sum_mail: Mailbox, plan: tail.Plan) -> None:
    """It has the PDL wait, after the addresses are known."""
    length, row, column = tail.grid_run(LATENT, plan)
    gSums = [tail.owners_slot(sum_mail, row, half * LATENT + column, plan.owned, plan) for half in range(2)]
    if const_expr(plan.two_shot):
        gPart = tail.owners_slot(latent_mail, row, column, plan.width, plan)
    else:
        gPart = latent_mail.multicast + ((Int32(latent_mail.rank) * plan.rows + row) * LATENT + column)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if row < plan.rows:
        rShares = load(g.shares + row * TOP, TOP)
        gRouted = g.routed + row * TOP * LATENT + column
        rPart = tree_sum([rShares[j] * load(gRouted + j * LATENT, length).to(Float32) for j in range(TOP)])
        send(gPart, rPart.to(BFloat16), multicast=not plan.two_shot)
        # Only now, so that they follow the latent over NVLink.
        rShared = [load(g.shared + row * HIDDEN + half * LATENT + column, length) for half in range(2)]
        for half in range_constexpr(2):
            send(gSums[half], rShared[half])
