"""Scenes on one GPU."""

import torch

from scenes.residual import HIDDEN, Residual
from scenes.stage import (
    INPUT,
    OUTPUT,
    SENTINEL,
    SHARED,
    STATE,
    Stage,
    normal,
    poisoned,
    rms_norm,
    rounded,
)
from warpsmith.emulator.machine import Access

HEADS = 12
DTYPES = (torch.float64, torch.float32)


def attn_res_mailbox(stage: Stage, rows: int = 2) -> None:
    """It polls in place of a PDL wait, so it requires that the kernel before does not use `out`."""
    residual, delta = Residual(rows, "mailbox"), normal(rows, HIDDEN, seed="delta")
    mailbox = torch.full((64, HIDDEN // 2), SENTINEL, dtype=torch.int32)
    mailbox.view(torch.bfloat16)[:rows] = delta
    box = stage.place("mailbox", mailbox.view(torch.bfloat16), SHARED)
    stage.launch("attn_res", residual.cfg | {"mailbox": 1}, delta=box, **residual.place(stage, Access.UNWRITTEN))
    stage.run()
    residual.expect(stage, {dtype: delta.to(dtype) for dtype in DTYPES})
    stage.problems += ["the mailbox is not re-armed"] * bool((mailbox != SENTINEL).any())


def projection(stage: Stage, rows: int, n: int, cluster: bool, k: int = HIDDEN, tp: int = 8) -> None:
    x, weight, out = normal(rows, k, seed="x"), normal(n, k, seed="weight", scale=k**-0.5), poisoned(rows, n)
    cfg = {"rows": rows, "n": n, "k": k}
    pointers = {"x": stage.place("x", x, INPUT), "weight": stage.place("weight", weight)}
    if cluster:
        cfg |= {"tp": tp, "box_rows": 128 if n == 6288 and rows <= 32 else 64}
        pointers["weight_map"] = stage.tensor_maps(
            (pointers["weight"], "bfloat16", (k, n), (2 * k,), (64, cfg["box_rows"]), 128)
        )
    stage.launch(
        "projection_cluster" if cluster else "projection", cfg, **pointers, out=stage.place("out", out, OUTPUT)
    )
    stage.run()
    stage.expect("out", out, lambda dtype: x.to(dtype) @ weight.to(dtype).T)


def mla_query(stage: Stage, rows: int) -> None:
    projected, slots = normal(rows, 3648, seed="projected"), (37 * torch.arange(rows) + 5) % 128
    weights = {
        "q_norm": normal(1536, seed="q", mean=1, scale=0.2),
        "kv_norm": normal(512, seed="kv", mean=1, scale=0.2),
        "w_qb": normal(192 * HEADS, 1536, seed="qb", scale=1536**-0.5),
        "w_uk": normal(HEADS, 128, 512, seed="uk", scale=128**-0.5),
        "q_scale": torch.tensor([2.0]),
        "k_scale": torch.tensor([4.0]),
    }
    cache, query = torch.zeros(128, 576, dtype=torch.uint8), torch.zeros(rows, HEADS, 576, dtype=torch.uint8)
    stage.launch(
        "mla_query",
        {"rows": rows, "heads": HEADS, "row_stride": 3648, "pages": 2},
        projected=stage.place("projected", projected, INPUT),
        cache=stage.place("cache", cache, STATE),
        slots=stage.place("slots", slots),
        query=stage.place("query", query, OUTPUT),
        **{name: stage.place(name, tensor) for name, tensor in weights.items()},
    )
    stage.run()

    def absorbed(dtype: torch.dtype) -> torch.Tensor:
        normed = rounded(rms_norm(projected[:, :1536].to(dtype), weights["q_norm"]))
        q = rounded(normed @ weights["w_qb"].to(dtype).T).view(rows, HEADS, 192)
        return 2 * torch.cat(
            [rounded(torch.einsum("rhn,hnl->rhl", q[..., :128], weights["w_uk"].to(dtype))), q[..., 128:]], -1
        )

    def cached(dtype: torch.dtype) -> torch.Tensor:
        latent, rope = projected[:, 1536:2112].to(dtype).split([512, 64], 1)
        return 4 * torch.cat([rounded(rms_norm(latent, weights["kv_norm"])), rope], 1)

    for name, codes, reference in (("query", query, absorbed), ("cache", cache[slots], cached)):
        as_stored = {dtype: reference(dtype) for dtype in DTYPES}
        as_stored[torch.float32] = as_stored[torch.float32].to(torch.float8_e4m3fn).float()
        stage.expect(name, codes.view(torch.float8_e4m3fn).float(), as_stored.__getitem__)


def mla_value(stage: Stage, rows: int = 5) -> None:
    latent, gate = normal(rows, HEADS, 512, seed="latent"), normal(rows, 128 * HEADS, seed="gate")
    w_uv, out = normal(HEADS, 128, 512, seed="uv", scale=512**-0.5), poisoned(rows, 128 * HEADS)
    lengths = torch.arange(rows, dtype=torch.int32)  # the first request is padding
    stage.launch(
        "mla_value",
        {"rows": rows, "heads": HEADS},
        latent=stage.place("latent", latent, INPUT),
        w_uv=stage.place("w_uv", w_uv),
        gate=stage.place("gate", gate, INPUT),
        lengths=stage.place("lengths", lengths),
        out=stage.place("out", out, OUTPUT),
    )
    stage.run()

    def reference(dtype: torch.dtype) -> torch.Tensor:
        values = rounded(torch.einsum("rhl,hvl->rhv", latent.to(dtype), w_uv.to(dtype))).flatten(1)
        return values * gate.to(dtype).sigmoid() * (lengths > 0)[:, None]

    stage.expect("out", out, reference)


def quack(stage: Stage, softmax: bool, width: int, rows: int = 3) -> None:
    """From 32,768 columns or so, a cluster shares a row. These launches do not use PDL."""
    x, weight, out = normal(rows, width, seed="x", scale=2), normal(width, seed="weight"), poisoned(rows, width)
    pointers = {
        "x": stage.place("x", x, INPUT),
        "weight": stage.place("weight", weight),
        "out": stage.place("out", out, OUTPUT),
    }
    stage.launch("quack_rows", {"rows": rows, "width": width, "softmax": softmax}, **pointers)
    stage.run()
    stage.expect("out", out, lambda dtype: x.to(dtype).softmax(1) if softmax else rms_norm(x.to(dtype), weight))
