"""The projections, the last AttnRes, the dense MLP, the embedding and the weight prefetch."""

from types import SimpleNamespace
from unittest import mock

import torch
from support import (
    BETA,
    BF16,
    DEVICE,
    HIDDEN,
    I64,
    LINEAR_BETA,
    Ranks,
    case,
    close,
    cute,
    empty,
    equal,
    ints,
    is_armed,
    layer,
    linear,
    main,
    mlp,
    normal,
    rms_norm,
    stream,
    upstream,
    weight,
)
from torch import Tensor

EPSILON = 1e-5


def attn_res(blocks: Tensor, prefix: Tensor, gains: Tensor, query: Tensor) -> Tensor:
    sources = torch.cat([blocks, prefix[:, None]], 1)
    mixed = (linear(rms_norm(sources, gains[0], EPSILON), query).softmax(1) * sources).sum(1)
    return rms_norm(mixed, gains[1], EPSILON)


@case("oproj_tensor_cores", 16, 9)
@case("oproj_grouped", 8, 9)
@case("oproj_fused", 16, 1)
def output_projection(tp: int, rows: int, saved: int = 2) -> None:
    """With its all-reduce and the AttnRes after it. The ranks have one matrix, and inputs of their own."""
    ranks, module, width = Ranks(tp), upstream("cutedsl.oproj.prepared"), 96 * 128 // tp
    matrix, x = weight(HIDDEN, width), normal(tp, rows, width, scale=tp**-0.5)
    prefix, blocks, gains, query = normal(rows, HIDDEN), normal(rows, 8, HIDDEN), normal(2, HIDDEN), weight(1, HIDDEN)
    decoder = SimpleNamespace(
        self_attn=SimpleNamespace(o_proj=layer(matrix)),
        mlp_res_norm=layer(gains[0], variance_epsilon=EPSILON),
        mlp_res_proj=layer(query),
        post_attention_layernorm=layer(gains[1], variance_epsilon=EPSILON),
        layer_idx=0,
        prev_valid_blocks=saved,
        is_block_write_layer=False,
    )
    boxes = [module.OprojMailbox(None, DEVICE, tp, rank, (1, tp, 64, HIDDEN)) for rank in ranks]
    prepared = [module.PreparedOproj(decoder, box, (rows,), False) for box in boxes]
    x_gpu, prefixes, blocks_gpu, out = x.cuda(), prefix.repeat(tp, 1, 1).cuda(), blocks.cuda(), empty(tp, rows, HIDDEN)
    for rank in ranks:
        prepared[rank].run(x_gpu[rank], prefixes[rank], blocks_gpu, out[rank])
    prefix = prefix + linear(x, matrix).to(BF16).float().sum(0).to(BF16)
    close("the prefix", prefixes, prefix.expand(tp, -1, -1))
    close("the output", out, attn_res(blocks[:, :saved], prefix, gains, query).expand(tp, -1, -1), 0.02)
    for box in boxes:
        is_armed("the mailbox", box.buffer)


@case("attn_res_final")
def final_attn_res(rows: int = 2, saved: int = 8) -> None:
    (prefix, delta), blocks = normal(2, rows, HIDDEN), normal(rows, saved, HIDDEN)
    gains, query, out = normal(2, HIDDEN), weight(1, HIDDEN), empty(rows, HIDDEN)
    weights = [each.cuda() for each in (gains[0], query, gains[1])]
    prepared = upstream("cutedsl.attn_res.prepared").PreparedAttnRes(weights, (saved, True, -1, True), (EPSILON,) * 2)
    prepared.run(delta.cuda(), prefix.cuda(), blocks.cuda(), out)
    close("the output", out, attn_res(blocks, prefix + delta, gains, query), 0.02)


@case("input_projection")
def input_projection(rows: int = 12, width: int = 64) -> None:
    x, matrix, out = normal(rows, HIDDEN), weight(width, HIDDEN), empty(rows, width)
    upstream("cutedsl.gemm.decode").DecodeProjection(matrix.cuda(), (rows,), {}).run(x.cuda(), out)
    close("the output", out, linear(x, matrix))


@case("dense_mlp")
def dense(rows: int = 3, width: int = 192) -> None:
    gate_up, down, x, out = weight(2 * width, HIDDEN), weight(HIDDEN, width), normal(rows, HIDDEN), empty(rows, HIDDEN)
    activation = SimpleNamespace(beta=BETA, linear_beta=LINEAR_BETA)
    module = SimpleNamespace(gate_up_proj=layer(gate_up), down_proj=layer(down), act_fn=activation)
    upstream("cutedsl.moe.dense").PreparedDenseMLP(module, (rows,)).run(x.cuda(), out)
    close("the output", out, mlp(x, gate_up, down))


@case("embedding")
def embedding() -> None:
    """Rank 1 of 2. The tokens that are not its own give zeros, which the all-reduce would add to the others' rows."""
    module, table, out = upstream("cutedsl.common.embedding"), normal(8, HIDDEN), empty(4, HIDDEN)
    with mock.patch.object(module, "get_tp_group", return_value=SimpleNamespace(all_reduce=lambda rows: rows)):
        module.PreparedEmbedding(layer(table, org_vocab_size=15), 2, 1).run(ints([9, 3, 15, 14]), out)
    equal("the rows", out, table[[1, 0, 0, 6]] * torch.tensor([1, 0, 0, 1])[:, None])


@case("prefetch", reference=False)
def prefetch() -> None:
    """It has no result. The emulator checks its addresses."""
    weights = [normal(count).cuda() for count in (40_000, 24)]
    ranges = ints([[0, 0], *([each.data_ptr(), each.nbytes] for each in weights)], I64)
    upstream("cutedsl.common.prefetch").compile_kernel(len(ranges), 2, 100, 0)(*cute(ranges), stream())
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
