"""The routed experts above 8 rows, with the kernels that plan for them, and the tail and the exchange after them."""

import cutlass
import torch
from support import (
    BF16,
    DEVICE,
    EXPERTS,
    HIDDEN,
    I32,
    LATENT,
    TOP,
    Ranks,
    case,
    close,
    cute,
    empty,
    equal,
    from_mxfp8,
    launch,
    linear,
    main,
    mlp,
    mxfp8,
    near,
    normal,
    rms_norm,
    stream,
    upstream,
)
from support.moe import EPSILON, FEW, SCALE, Experts, Layer


@case("moe_experts_grouped")
def grouped(rows: int = 9, tp: int = 16) -> None:
    experts, latent, out = Experts(tp), normal(rows, LATENT), empty(rows * TOP, LATENT)
    ids = torch.rand(rows, FEW).topk(TOP).indices.int()
    experts.engine.grids[rows] = 16
    experts.engine.prepare(rows, upstream("cutedsl.moe.experts_runtime").scratch(tp, DEVICE), out)
    experts.engine.run(latent.cuda(), ids.cuda())
    near("the experts", out.view(rows, TOP, -1), experts.reference(latent, ids), 0.02)


@case("moe_experts_wide")
def wide(rows: int = 65, tp: int = 16) -> None:
    moe, experts, module, x = Layer(tp, few=True), Experts(tp), upstream("cutedsl.moe.wide"), normal(rows, HIDDEN)
    scratch = upstream("cutedsl.moe.experts_runtime").scratch(tp, DEVICE, wide=True)
    ids, shares, expanded, out = (
        empty(rows, TOP, dtype=I32),
        empty(rows, TOP),
        empty(rows * TOP, LATENT),
        empty(rows, LATENT),
    )
    logits, bias, latent = linear(x, moe.router).cuda(), moe.bias.cuda(), linear(x, moe.down).to(BF16).cuda()
    experts.engine.prepare(rows, scratch, expanded, planned=True, listed=True)
    operands = cute(logits, bias, ids, shares, latent, *(scratch[name] for name in ("plan", "lists", "workspace")))
    module.compile_wide_route(rows, True, tp, 0)(*operands, cutlass.Float32(SCALE), stream())
    experts.engine.run(latent, scratch["lists"])
    module.compile_finalize(rows, 0)(*cute(expanded, shares, out), stream())
    moe.check_routes(x, ids, shares)
    near("the sum", out, moe.routed(x, experts, ids), 0.01)


@case("moe_wave_tail")
def wave_tail(rows: int = 5, tp: int = 8) -> None:
    """The experts' sums have arrived. Each rank sends its shared expert's from a side stream, as upstream does."""
    ranks, moe, x, routed = Ranks(tp), Layer(tp), normal(rows, HIDDEN), normal(rows, LATENT)
    tails, shared = [moe.tail(rank, rows) for rank in ranks], mlp(x, *moe.shared).to(BF16).cuda()
    for each in tails:
        each.tail_box.latent.buffer[0, :, :rows] = routed.cuda()
    unused = empty(rows * TOP, LATENT), empty(rows, TOP), shared
    for rank in ranks:
        with torch.cuda.stream(torch.cuda.Stream()):
            tails[rank].push(shared)
        tails[rank].run(*unused, shared, consume=lambda out: out)
    expected = moe.output(x, routed)
    for each in tails:
        close("the output", each.tail_box.out.buffer[0, :rows], expected)


@case("moe_expert_parallel")
def expert_parallel(size: int = 2, rows: int = 3, epochs: int = 2) -> None:
    """Dispatch and combine. The experts' results are given, so that the epochs follow with no wait between."""
    ranks, module, gain = Ranks(size), upstream("cutedsl.moe.ep.comm"), normal(LATENT)
    boxes = [module.EpBuffers(None, size, rank, rows, DEVICE) for rank in ranks]
    x, shares, ids = (
        normal(size, rows, LATENT),
        torch.rand(size, rows, TOP),
        torch.randint(EXPERTS, (size, rows, TOP)).int(),
    )
    ids[:, 0] %= EXPERTS // size  # this row goes to rank 0 alone
    results, normed = normal(size, size, 8, LATENT), empty(epochs, size, rows, LATENT)  # by holder, source and row
    x_gpu, ids_gpu, shares_gpu, results_gpu, gain_gpu = (each.cuda() for each in (x, ids, shares, results, gain))
    for rank in ranks:
        layout, peers = boxes[rank].layout, boxes[rank].peers
        dispatch, combine = module.EpDispatch(layout, rows, rank), module.EpCombine(layout, rows, rank, 4, EPSILON)
        for epoch in range(epochs):
            launch(dispatch, x_gpu[rank], ids_gpu[rank], shares_gpu[rank], peers)
            launch(combine, results_gpu[rank].flatten(0, 1), ids_gpu[rank], gain_gpu, normed[epoch, rank], peers)
    holds = torch.stack([(ids // (EXPERTS // size) == rank).any(-1) for rank in range(size)])
    for box, held in zip(boxes, holds, strict=True):
        arrived = from_mxfp8(box.x(8 * size), box.sf(8 * size)).view(size, 8, -1)[:, :rows]
        equal("the dispatched rows", arrived[held], mxfp8(x)[held])
    total = (results[:, :, :rows].float() * holds[..., None]).sum(0).to(BF16)
    for each in normed:
        close("the combined rows", each, rms_norm(total, gain, EPSILON))


if __name__ == "__main__":
    main()
