"""The MoE front: the sharded router and down projection, top-16 routing, and the shared expert beside them."""

from types import SimpleNamespace
from typing import Any

import cutlass
import torch
from support import (
    BETA,
    DEVICE,
    EXPERTS,
    HIDDEN,
    I32,
    I64,
    LATENT,
    LINEAR_BETA,
    TOP,
    Ranks,
    case,
    close,
    cute,
    empty,
    equal,
    from_mxfp8,
    ints,
    is_armed,
    linear,
    main,
    mlp,
    mxfp8,
    normal,
    stream,
    upstream,
)
from support.moe import SCALE, Layer
from torch import Tensor


def mailboxes(ranks: Ranks, *shape: int) -> list[Any]:
    return [upstream("cutedsl.oproj.prepared").OprojMailbox(None, DEVICE, ranks.count, rank, shape) for rank in ranks]


def planned(plan: Tensor, capacity: int, rows: int) -> Tensor:
    """The latent rows in a plan for the experts. A row's scales are 28 words, one in every 16 bytes."""
    values, scales = plan.cpu().split([capacity * LATENT, capacity * 448])
    return from_mxfp8(values.view(-1, LATENT)[:rows], scales.view(-1, 28, 16)[:rows, :, :4].flatten(1))


@case("moe_front_merged", 48, epochs=1)
@case("moe_front_split", 12)
@case("moe_front_grouped", 6)
@case("moe_front", 2)
def front(rows: int, epochs: int = 2, tp: int = 8) -> None:
    """Every rank routes. Unless that is one kernel with the shared expert's first half, only rank 0 runs that."""
    ranks, moe = Ranks(tp), Layer(tp)
    boxes, scattered = mailboxes(ranks, 1, 64, LATENT + 2 * EXPERTS), mailboxes(ranks, 3, tp, 64, HIDDEN // tp)
    fronts, plans = [], []
    for rank in ranks:
        scratch = upstream("cutedsl.moe.prepared").MoEScratch(tp, DEVICE, (rows,))
        operands = moe.module, moe.packed(rank).cuda(), boxes[rank], scratch.front, (rows,), BETA, LINEAR_BETA
        fronts.append(upstream("cutedsl.moe.front").SharedFront(*operands, scratch.plan, scratch.shared))
        plans.append(scratch.plan)
    [peers] = cute(ints(scattered[0].handle.buffer_ptrs, I64))
    tail = SimpleNamespace(peers=peers, ring=(cutlass.Int32(0), cutlass.Int32(0)), push=lambda _: None)
    for _ in range(epochs):
        x = normal(rows, HIDDEN)
        on_gpu, results = x.cuda(), []
        for rank in ranks:
            results.append(fronts[rank].route(on_gpu))
            if rank == 0:
                shared, second_half = fronts[rank].shared_expert(on_gpu, tail)
                if second_half:
                    second_half()
        expected = linear(x, moe.down)
        for box, plan, (ids, shares, latent) in zip(boxes, plans, results, strict=True):
            moe.check_routes(x, ids, shares)
            close("the latent", latent, expected)
            is_armed("the mailbox", box.buffer)
            if rows > 8:
                equal("the plan", planned(plan, 64, rows), mxfp8(latent.cpu()))
        if rows > 8:
            shared = torch.cat([each.buffer[0, 0, :rows] for each in scattered], 1)
        close("the shared expert", shared, mlp(x, *moe.shared))


@case("moe_front_wide")
def wide(rows: int = 65, tp: int = 8) -> None:
    """cuBLAS does the product at this size, so here torch does. Every rank publishes, and rank 0 routes."""
    ranks, moe, module = Ranks(tp), Layer(tp), upstream("cutedsl.moe.wide")
    x, boxes = normal(rows, HIDDEN), mailboxes(ranks, 1, rows, LATENT + 2 * EXPERTS)
    products = [linear(x, moe.packed(rank)).cuda() for rank in range(tp)]
    scratch = upstream("cutedsl.moe.experts_runtime").scratch(tp, DEVICE, wide=True)
    ids, shares, bias = empty(rows, TOP, dtype=I32), empty(rows, TOP), moe.bias.cuda()
    publish = module.compile_publish(rows, products[0].shape[1], EXPERTS // tp, LATENT // tp, 0)
    route = module.compile_sharded_route(rows, True, tp, 0, rows)
    for rank in ranks:
        publish(*cute(products[rank]), cutlass.Int64(boxes[rank].mc), cutlass.Int32(rank), stream())
        if rank == 0:
            buffers = [scratch[name] for name in ("plan", "lists", "workspace")]
            route(*cute(boxes[0].buffer, bias, ids, shares, *buffers), cutlass.Float32(SCALE), stream())
    moe.check_routes(x, ids, shares)
    latent = torch.cat([each.cpu()[:, -LATENT // tp :] for each in products], 1).bfloat16()
    equal("the plan", planned(scratch["plan"], 1024, rows), mxfp8(latent))
    counts = scratch["lists"][: 2 * EXPERTS].view(2, -1).sum(0)
    equal("the experts' counts", counts, ids.cpu().flatten().bincount(minlength=EXPERTS))
    is_armed("the mailbox", boxes[0].buffer)


if __name__ == "__main__":
    main()
