"""Scenes on 8 or 16 GPUs at K3's real shapes, over several layers' epochs."""

from functools import cache

import torch

from scenes.one_rank import DTYPES
from scenes.residual import HIDDEN, Residual
from scenes.stage import INPUT, Stage, normal, rms_norm, rounded
from warpsmith.models.kimi_k3.shapes import LATENT

CAPACITY = 64


@cache
def _weight(rank: int, rows: int, columns: int, fan_in: int) -> torch.Tensor:
    return normal(rows, columns, seed=("weight", rank), scale=fan_in**-0.5)


def _expect_on_all(stage: Stage, residuals: list[Residual], delta: dict[torch.dtype, torch.Tensor]) -> None:
    residuals[0].expect(stage, delta)
    if not all(torch.equal(each.out.view(torch.int16), residuals[0].out.view(torch.int16)) for each in residuals):
        stage.problems.append("the ranks' outputs differ")


def _attended(rank: int, epoch: int, tp: int, rows: int) -> torch.Tensor:
    return normal(rows, 96 * 128 // tp, seed=("x", rank, epoch))


@cache
def _projected(tp: int, rows: int, epochs: int, dtype: torch.dtype) -> torch.Tensor:
    """By epoch: the sum over the ranks."""
    total = torch.zeros(epochs, rows, HIDDEN, dtype=dtype)
    for rank in range(tp):
        x = torch.stack([_attended(rank, epoch, tp, rows) for epoch in range(epochs)]).to(dtype)
        total += rounded(x @ _weight(rank, HIDDEN, x.shape[-1], 96 * 128).to(dtype).T)
    return rounded(total)


def oproj(stage: Stage, tp: int, rows: int, epochs: int, two_shot: bool = False) -> None:
    """Output projection, all-reduce and AttnRes. Two mailboxes take turns."""
    stage.open(tp)
    turns = [stage.mailboxes("mailbox", tp, tp * CAPACITY * HIDDEN) for _ in range(min(2, epochs))]
    peers = [stage.place("peers", torch.tensor([box.address for box in boxes])) for boxes, _ in turns]
    residuals = [[Residual(rows, epoch) for _ in range(tp)] for epoch in range(epochs)]
    for rank in range(tp):
        weight = stage.place("weight", _weight(rank, HIDDEN, 96 * 128 // tp, 96 * 128))
        for epoch, own in enumerate(each[rank] for each in residuals):
            stage.launch(
                "oproj_allreduce",
                own.cfg | {"ranks": tp, "two_shot": two_shot},
                rank,
                weight=weight,
                rank=rank,
                x=stage.place("x", _attended(rank, epoch, tp, rows), INPUT),
                mailbox=turns[epoch % 2][0][rank],
                mailbox_multicast=turns[epoch % 2][1],
                mailbox_peers=peers[epoch % 2],
                **own.place(stage),
            )
    stage.run()
    for epoch, each in enumerate(residuals):
        _expect_on_all(stage, each, {dtype: _projected(tp, rows, epochs, dtype)[epoch] for dtype in DTYPES})


def _tail_inputs(rank: int, epoch: int, rows: int) -> dict[str, torch.Tensor]:
    return {
        "routed": normal(rows, 16, LATENT, seed=("routed", rank, epoch)),
        "shares": normal(rows, 16, seed=("shares", epoch)).softmax(1),
        "shared": normal(rows, HIDDEN, seed=("shared", rank, epoch), scale=0.3),
    }


@cache
def _tail(tp: int, rows: int, epoch: int, dtype: torch.dtype) -> torch.Tensor:
    ranks = [{name: x.to(dtype) for name, x in _tail_inputs(rank, epoch, rows).items()} for rank in range(tp)]
    return _delta(ranks, dtype)


def _delta(ranks: list[dict[str, torch.Tensor]], dtype: torch.dtype) -> torch.Tensor:
    tp = len(ranks)
    latent = torch.stack([rounded((each["shares"][..., None] * each["routed"]).sum(1)) for each in ranks]).sum(0)
    normed = rounded(rms_norm(rounded(latent), normal(LATENT, seed="norm", mean=1, scale=0.2)))
    up = torch.cat([normed @ _weight(rank, HIDDEN // tp, LATENT, LATENT).to(dtype).T for rank in range(tp)], 1)
    return rounded(rounded(up) + rounded(torch.stack([each["shared"] for each in ranks]).sum(0)))


def moe_tail(stage: Stage, rows: int, epochs: int, tp: int = 8) -> None:
    """Each layer's tail multicasts its output into the mailbox that the next layer's AttnRes polls."""
    stage.open(tp)
    latents, latents_multicast = stage.mailboxes("latents", tp, 3 * tp * CAPACITY * LATENT)
    shards, _ = stage.mailboxes("shards", tp, 3 * CAPACITY * HIDDEN)
    outputs, out_multicast = stage.mailboxes("output", tp, CAPACITY * HIDDEN)
    peers = stage.place("peers", torch.tensor([pointer.address for pointer in shards]))
    norm_weight = stage.place("norm_weight", normal(LATENT, seed="norm", mean=1, scale=0.2))
    residuals = [[Residual(rows, epoch) for _ in range(tp)] for epoch in range(epochs)]
    for rank in range(tp):
        weight = stage.place("up", _weight(rank, HIDDEN // tp, LATENT, LATENT))
        weight_map = stage.tensor_maps(
            (weight, "uint16", (256, LATENT // 256, HIDDEN // tp), (512, 2 * LATENT), (256, 2, 32))
        )
        for epoch, own in enumerate(each[rank] for each in residuals):
            stage.launch(
                "tail",
                {"rows": rows},
                rank,
                latents=latents[rank],
                shards=shards[rank],
                weight_map=weight_map,
                norm_weight=norm_weight,
                peers=peers,
                out=outputs[rank],
                latents_multicast=latents_multicast,
                out_multicast=out_multicast,
                third=epoch % 3,
                rank=rank,
                last_third=(epoch - 1) % 3,
                **{name: stage.place(name, x, INPUT) for name, x in _tail_inputs(rank, epoch, rows).items()},
            )
            stage.launch("attn_res", own.cfg | {"mailbox": 1}, rank, delta=outputs[rank], **own.place(stage))
    stage.run()
    for epoch, each in enumerate(residuals):
        _expect_on_all(stage, each, {dtype: _tail(tp, rows, epoch, dtype) for dtype in DTYPES})
