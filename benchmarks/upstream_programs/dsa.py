"""The indexer of sparse attention: its inputs, its scores, and its top-k on one rank and on several."""

from types import SimpleNamespace
from typing import Any

import torch
from cutlass import Float32, Int32, Int64
from support import (
    BF16,
    DEVICE,
    F32,
    FP8,
    I32,
    I64,
    Ranks,
    case,
    close,
    empty,
    equal,
    ints,
    launch,
    linear,
    main,
    near,
    normal,
    rms_norm,
    stand_in,
    upstream,
    weight,
    zeros,
)
from torch import Tensor

HEADS, KEY, EPSILON = 32, 1536, 1e-6
"""KEY is the column of the key in a projected row. The heads' weights follow it."""


def dsa(module: str) -> Any:
    for name in (
        "model_executor.warmup.jit_warmup",
        "model_executor.warmup.jit_warmup_cutedsl_helper",
        "utils.import_utils",
    ):
        stand_in(f"vllm.{name}", VllmCuTeDSLJitKernel=list)
    return upstream(f"cutedsl.dsa.{module}")


def scales_of(values: Tensor) -> Tensor:
    return (values.float().abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()


@case("dsa_inputs_tensor_cores", "front_mma")
@case("dsa_inputs_cluster", "front")
@case("dsa_inputs", "index")
def inputs(kind: str, rows: int = 3) -> None:
    projected, gain, matrix = normal(rows, KEY + 128 + HEADS), normal(1536), weight(HEADS * 128, 1536)
    norm, slots = normal(2, 128, dtype=F32), [5, 63, 20]
    query = linear(rms_norm(projected[:, :1536], gain, EPSILON).to(BF16), matrix).to(BF16)
    cache, out, shares = (
        zeros(1, 64, 132, dtype=torch.uint8),
        empty(rows, HEADS, 128, dtype=torch.uint8),
        empty(rows, HEADS),
    )
    x, w, module = projected.cuda(), matrix.cuda(), dsa(kind)
    rest = *norm.cuda(), cache, ints(slots, I64), out, shares, Float32(EPSILON)
    if kind == "index":
        launch(module.DsaIndex(KEY, KEY + 128), x, query.cuda(), *rest)
    elif kind == "front":
        launch(module.IndexFront(rows, KEY, KEY + 128), x, gain.cuda(), w, *rest, Float32(EPSILON))
    else:
        kernel = module.IndexFrontMma(rows, KEY, KEY + 128, row_pitch=x.shape[1])
        tensor_map = upstream("cutedsl.gemm.projection").weight_map(w, 128)
        launch(kernel, x, x, gain.cuda(), Int64(tensor_map.data_ptr()), *rest, Float32(EPSILON))
    query = query.view(rows, HEADS, 128)
    near("the query", out.view(FP8), (query / scales_of(query)).to(FP8), 0.02)
    close("the heads' weights", shares, projected[:, -HEADS:] * scales_of(query)[..., 0] / (HEADS * 128) ** 0.5)
    key = torch.layer_norm(projected[:, KEY : KEY + 128].float(), [128], norm[0], norm[1], EPSILON).to(BF16)
    values, scales = cache.cpu().flatten().split([64 * 128, 64 * 4])
    near("the keys", values.view(FP8).float().view(64, 128)[slots], (key / scales_of(key)).to(FP8), 0.02)
    equal("their scales", scales.view(F32)[slots], scales_of(key)[:, 0])


@case("dsa_select")
def select(tokens: int = 2, top: int = 1024, pages: int = 48) -> None:
    """One request is longer than the top-k, and the other is taken whole."""
    ends, table = [[2499, 2500], [99, 100]], torch.randperm(pages).int().repeat(2, 1)
    keys, exponents = normal(pages, 64, 128, dtype=FP8), torch.randint(126, 129, (pages, 64), dtype=torch.uint8)
    cache = torch.cat([keys.view(torch.uint8).flatten(1), exponents.repeat_interleave(4, 1)], 1).view(pages, 64, 132)
    query, shares, rows = normal(2 * tokens, HEADS, 128, dtype=FP8), normal(2 * tokens, HEADS).abs(), 2 * tokens
    indexer = SimpleNamespace(k_cache=SimpleNamespace(kv_cache=cache.cuda()), topk_tokens=top, max_model_len=64 * pages)
    fused = dsa("indexer").FusedIndexer(indexer, [(rows, tokens)], DEVICE, rows)
    step = SimpleNamespace(seq_lens=ints(ends), block_table=table.cuda())
    out, counts = fused.run(query.cuda(), shares.cuda(), step, step.block_table, 64, rows, tokens)
    for row, end in enumerate(ends[0] + ends[1]):
        scores = (linear(keys.flatten(0, 1), query[row]).relu() @ shares[row].float()) * (
            exponents.flatten() - 127.0
        ).exp2()
        visible = (64 * table[0, :, None] + torch.arange(64)).flatten()[:end]
        chosen = out[row, : int(counts[row])].cpu()
        assert len(chosen.unique()) == min(end, top) and torch.isin(chosen, visible).all(), f"row {row} has wrong keys"
        close("the scores", scores[chosen].sort(descending=True).values, scores[visible].topk(len(chosen)).values)


@case("dsa_exchange_digits", 16, 2048, 192, 8704, 4)
@case("dsa_exchange", 2, 128, 96, 512, 1)
def exchange(size: int, top: int, local: int, length: int, cluster: int, rows: int = 2) -> None:
    """Rank 1 has more than its share of the second row's best keys, which takes a second round."""
    ranks, module = Ranks(size), dsa("topk_exchange")
    scores, words = normal(size, rows, length), top + top // 32
    scores[1, 1] += 1.5
    links, merges = [module.TopkExchange(None, DEVICE, size, rank, rows, local) for rank in ranks], []
    received, flags = zeros(size, rows, (top - 1) // local, words), zeros(size, size, rows)
    peers = [ints([each.data_ptr() for each in buffer], I64) for buffer in (received, flags)]
    for rank in range(size):
        workspace = SimpleNamespace(max_rows=rows, topk=top, local_topk=local, world_size=size, rank=rank)
        workspace.recv, workspace.flags, workspace.peer_recv, workspace.peer_flags = received[rank], flags[rank], *peers
        workspace.seq2, workspace.sat_word = zeros(rows), zeros(rows)
        merges.append(module.ExchangeMerge(links[rank], workspace, rows, top, 64))
    first = dsa("indexer").IndexerLocalTopk(rows, local, length, size, cluster)
    logits, ends, table = scores.cuda(), ints([length] * rows), ints([list(range(length // 64))])
    requests, out, counts = zeros(rows), empty(size, rows, top, dtype=I32), [empty(rows, dtype=I32) for _ in links]
    for rank in ranks:
        link, candidates = links[rank], (empty(rows, local + local // 32, dtype=I32), empty(rows, dtype=I32))
        flat = logits[rank].view(torch.int16).flatten()
        launch(first, flat, ends, *candidates, link.peers, link.epoch, Int32(rank), Int32(rows))
        merges[rank](logits[rank], ends, requests, table, 64, out[rank], counts[rank])
    assert merges[0].ws.seq2[1] == 1, "there was no second round"
    for row in range(rows):
        chosen = [scores[rank, row][out[rank, row, : int(counts[rank][row])].cpu().unique()] for rank in range(size)]
        equal("the scores", torch.cat(chosen).sort(descending=True).values, scores[:, row].flatten().topk(top).values)


if __name__ == "__main__":
    main()
