"""What stands around the MLA core: the split query, the gate, and the exchanges of context parallelism."""

import math

import torch
from cutlass import Float32, Int32
from support import (
    BF16,
    DEVICE,
    F32,
    FP8,
    Ranks,
    case,
    close,
    cute,
    empty,
    ints,
    is_armed,
    launch,
    linear,
    main,
    near,
    normal,
    rms_norm,
    stream,
    upstream,
    zeros,
)

HEADS, EPSILON = 2, 1e-6


@case("mla_query_quantize", 3, False)
@case("mla_query_absorb", 21, True)
def split_query(rows: int, absorbs: bool, size: int = 2) -> None:
    """The norm, and after Q_B's product the query and the cache's row. Each rank then waits for the others' heads."""
    ranks, wide, overlap = Ranks(size), upstream("cutedsl.mla.query_wide"), upstream("cutedsl.dsa.overlap")
    boxes = [upstream("cutedsl.mla.dcp").DcpBox(None, DEVICE, size, rank, HEADS) for rank in ranks]
    projected, gains, heads = normal(rows, 2112), (normal(1536), normal(512)), normal(size, rows, HEADS, 192)
    w_uk, slots = normal(HEADS, 128, 512, scale=128**-0.5), torch.randperm(64)[:rows]
    latent = torch.einsum("srhp,hpl->srhl", heads[..., :128].float(), w_uk.float()).to(BF16)
    kernel = (wide.MlaAbsorb if absorbs else wide.MlaQuant)(HEADS, rows, dsa=False, dcp=size)
    norm, wait = overlap.QueryNorm(12, rows), overlap.QueryWait(rows, size * HEADS, size * HEADS, 1)
    first, heads_gpu = [each.cuda() for each in (projected, *gains)], heads.flatten(2).cuda()
    factors = [w_uk.cuda() if absorbs else each.transpose(0, 1).contiguous().cuda() for each in latent]
    normed, caches = empty(size, rows, 1536), zeros(size, 1, 64, 576, dtype=torch.uint8)
    last = slots.cuda(), ints([2], F32), ints([0.5], F32), Float32(EPSILON)
    for rank in ranks:
        box, own = boxes[rank], empty(rows, HEADS, 576, dtype=torch.uint8)
        launch(norm, *first[:2], normed[rank], Float32(EPSILON))
        launch(
            kernel, *first, heads_gpu[rank], factors[rank], caches[rank], *last, own, box.q[0], box.mc(0), Int32(rank)
        )
        launch(wait, box.q[0])
    query = 2 * torch.cat([latent, heads[..., 128:]], -1).transpose(0, 1).flatten(1, 2)
    row = 0.5 * torch.cat([rms_norm(projected[:, 1536:2048], gains[1], EPSILON).to(BF16), projected[:, 2048:]], 1)
    for rank, box in enumerate(boxes):
        close("the norm", normed[rank], rms_norm(projected[:, :1536], gains[0], EPSILON))
        near("the query", box.q[0, :rows].view(FP8), query.to(FP8), 0.015)
        near("the cache", caches[rank, 0].cpu()[slots].view(FP8), row.to(FP8), 0.015)


@case("mla_gate")
def gate(rows: int = 18) -> None:
    values, gates, lengths = normal(HEADS, rows, 128), normal(rows, HEADS * 128), torch.arange(rows).int() % 5
    out = empty(rows, HEADS * 128)
    launch(upstream("cutedsl.mla.value").MlaGate(HEADS, rows), values.cuda(), gates.cuda(), lengths.cuda(), out)
    close("the output", out, values.transpose(0, 1).flatten(1) * gates.float().sigmoid() * (lengths > 0)[:, None])


@case("mla_merge_projected", "proj")
@case("mla_merge", "bf16")
def merge(partials: str, size: int = 2, rows: int = 3, epochs: int = 3) -> None:
    """Each rank has attended to its shard with every rank's heads. Rank 1 holds nothing of the last request."""
    ranks, module = Ranks(size), upstream("cutedsl.mla.dcp")
    boxes = [module.DcpBox(None, DEVICE, size, rank, HEADS, partials=partials) for rank in ranks]
    latents = normal(epochs, size, rows, 1, size * HEADS, 512)
    sums = normal(epochs, size, rows, 1, size * HEADS, dtype=F32)
    w_uv, gates = normal(size * HEADS, 128, 512, scale=512**-0.5), normal(rows, HEADS * 128)
    lengths, totals = [ints([9] * (rows - 1) + [int(rank == 0)]) for rank in range(size)], ints([9] * rows)
    latents_gpu, sums_gpu, gates_gpu, out = latents.cuda(), sums.cuda(), gates.cuda(), empty(epochs, size, *gates.shape)
    weights = [w_uv.cuda().mT] * size if partials == "proj" else w_uv.cuda().mT.chunk(size)
    layout = upstream("cutedsl.common.host").layout(weights[0])
    kernel = module.compile_value(HEADS, size, rows, 64, layout, HEADS * 128, 0, partials=partials)
    for rank in ranks:
        mail = boxes[rank].mailbox(rows)
        for epoch in range(epochs):
            own, parity = (latents_gpu[epoch, rank], sums_gpu[epoch, rank], lengths[rank]), epoch % 2
            exchange = mail.partial[parity], mail.lse[parity], mail.peers, mail.lse_peers, boxes[rank].q[parity]
            operands = cute(*own, *exchange, weights[rank], gates_gpu, totals, out[epoch, rank])
            kernel(*operands, Int32(parity), Int32(rank), stream())
    sums[:, 1:, -1] = -math.inf
    merged = (latents * (sums * math.log(2)).softmax(1)[..., None]).sum(1)[:, :, 0]
    values = torch.einsum("erhl,hvl->erhv", merged, w_uv.float()).unflatten(2, (size, HEADS)).transpose(1, 2)
    close("the output", out, values.flatten(3) * gates.float().sigmoid(), 0.02)
    for box in boxes:
        is_armed("the mailbox", box.mailbox(rows).partial)


@case("dsa_sparse_attention")
def sparse(size: int = 2, rows: int = 2, heads: int = 8, width: int = 320, scale: float = 0.06) -> None:
    """Each rank attends to its selected rows of the cache, and sends the result to the heads' owner, which merges."""
    ranks, dcp, module = Ranks(size), upstream("cutedsl.mla.dcp"), upstream("cutedsl.dsa.attn_sparse")
    boxes, everyone = [dcp.DcpBox(None, DEVICE, size, rank, heads) for rank in ranks], size * heads
    query, caches, counts = (
        normal(rows, everyone, 576, dtype=FP8),
        normal(size, 512, 576, dtype=FP8),
        [[300, 5], [40, 0]],
    )
    selected = torch.rand(size, rows, 512).topk(width).indices.int()
    w_uv, gates, out = (
        normal(size, heads, 128, 512, scale=512**-0.5),
        normal(rows, heads * 128),
        empty(size, rows, heads * 128),
    )
    for box in boxes:
        box.q[0, :rows] = query.view(torch.uint8).cuda()
    caches_gpu, selected_gpu, w_uv_gpu, gates_gpu = (each.cuda() for each in (caches, selected, w_uv, gates))
    valid, totals = [ints(each) for each in counts], ints([9] * rows)
    attend = module.compile_sparse(rows, everyone, everyone, width, 64, 0, (heads, size))
    layout = upstream("cutedsl.common.host").layout(w_uv_gpu[0].mT)
    options = {"dsa_heads": everyone, "dsa_bf16": False, "pushed": True, "rows_per_cta": 2}
    finish = dcp.compile_value(heads, size, rows, 64, layout, heads * 128, 0, **options)
    for rank in ranks:
        box, mail = boxes[rank], boxes[rank].mailbox(rows)
        unused = box.rows[:rows], box.rows_lse[:rows]
        operands = box.q[0], caches_gpu[rank], selected_gpu[rank], valid[rank], *(each[:, 0] for each in unused)
        module.run_sparse(attend, *operands, scale / math.log(2), 1.0, (mail, 0, rank))
        exchange = mail.partial[0], mail.lse[0], mail.peers, mail.lse_peers, box.q[0]
        views = cute(*unused, valid[rank], *exchange, w_uv_gpu[rank].mT, gates_gpu, totals, out[rank])
        finish(*views, Int32(0), Int32(rank), stream())
    for row in range(rows):
        keys = torch.cat([caches[rank].float()[selected[rank, row, : counts[rank][row]]] for rank in range(size)])
        latent = ((scale * linear(query[row], keys)).softmax(1) @ keys[:, :512]).view(size, heads, 512)
        values = torch.einsum("shl,shvl->shv", latent, w_uv.float()).flatten(1)
        near("the output", out[:, row], values * gates[row].float().sigmoid(), 0.04)


if __name__ == "__main__":
    main()
