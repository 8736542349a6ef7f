"""A random MoE layer in the forms that upstream's launchers take, and its reference."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from support import (
    BF16,
    DEVICE,
    EXPERTS,
    F32,
    HIDDEN,
    LATENT,
    TOP,
    close,
    layer,
    linear,
    mlp,
    mxfp8,
    normal,
    rms_norm,
    situ,
    upstream,
    weight,
)

SCALE, EPSILON = 2.5, 1e-5
FEW = 20
"""The experts that have weights here."""
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_PAIRS = torch.cartesian_prod(*[torch.cat([_E2M1, -_E2M1])] * 2).flip(1)  # by byte: its low half, then its high


class Mxfp4:
    """A matrix for each expert."""

    def __init__(self, rows: int, columns: int) -> None:
        self.codes = torch.randint(1 << 62, (FEW, rows, columns // 16)).view(torch.uint8)
        middle = 126 - columns.bit_length() // 2
        self.scales = torch.randint(middle - 1, middle + 2, (FEW, rows, columns // 32), dtype=torch.uint8)

    def matrix(self, expert: int) -> Tensor:
        values = torch.embedding(_PAIRS, self.codes[expert].int()).view(*self.scales[expert].shape, 32)
        return (values * (self.scales[expert, ..., None].float() - 127).exp2()).flatten(1)

    def as_loaded(self, order: Tensor) -> list[Tensor]:
        """The rows in `order`, shuffled in groups of 32; and the scales in tiles of 128 rows by 4."""
        order = order.view(-1, 8, 4).mT.flatten()
        tiles = self.scales[:, order].view(FEW, -1, 4, 32, self.scales.shape[2] // 4, 4)
        return [self.codes[:, order].cuda(), tiles.transpose(2, 4).contiguous().cuda()]


class Experts:
    """One rank's slice of each. At TP16 its width of 192 is padded to 256."""

    def __init__(self, tp: int) -> None:
        live, width = 3072 // tp, 384 if tp == 8 else 256
        self.gate_up, self.down = Mxfp4(2 * width, LATENT), Mxfp4(LATENT, width)
        self.gate_up.codes.unflatten(1, (2, width))[:, :, live:] = 0
        up_then_gate = torch.arange(2 * width).view(2, width).flip(0).T.flatten()
        loaded = [*self.gate_up.as_loaded(up_then_gate), *self.down.as_loaded(torch.arange(LATENT))]
        self.engine = upstream("cutedsl.moe.experts_runtime").PersistentExperts(*loaded)

    def reference(self, latent: Tensor, ids: Tensor) -> Tensor:
        """By row and route."""
        outputs = []
        for expert in range(FEW):
            hidden = situ(*linear(mxfp8(latent), self.gate_up.matrix(expert)).chunk(2, 1))
            outputs.append(linear(mxfp8(hidden), self.down.matrix(expert)))
        return torch.stack(outputs)[ids, torch.arange(len(ids))[:, None]].to(BF16)


class Layer:
    """All ranks have the same slice of the shared expert. With `few`, the bias keeps the routes to the FEW."""

    def __init__(self, tp: int, few: bool = False) -> None:
        self.tp, self.router, self.down = tp, weight(EXPERTS, HIDDEN), weight(LATENT, HIDDEN)
        self.bias = normal(EXPERTS, scale=0.05, dtype=F32) + 2 * few * (torch.arange(EXPERTS) < FEW)
        self.shared = weight(2 * 6144 // tp, HIDDEN), weight(HIDDEN, 6144 // tp)
        self.gain, self.up = 1 + normal(LATENT, scale=0.2), weight(HIDDEN, LATENT)

    @cached_property
    def module(self) -> SimpleNamespace:
        return SimpleNamespace(
            gate=layer(self.router, e_score_correction_bias=self.bias.cuda()),
            routed_expert_down_proj=layer(self.down),
            shared_experts=SimpleNamespace(gate_up_proj=layer(self.shared[0]), down_proj=layer(self.shared[1])),
            routed_scaling_factor=SCALE,
            moe_renormalize=True,
        )

    @cached_property
    def _tail_weights(self) -> tuple[Tensor, Tensor]:
        return self.gain.cuda(), self.up.cuda()

    def packed(self, rank: int) -> Tensor:
        """The rank's rows of the router, padded to a multiple of 16, and then its rows of the down projection."""
        router, down = (each.chunk(self.tp)[rank] for each in (self.router, self.down))
        return torch.cat([torch.nn.functional.pad(router, (0, 0, 0, -len(router) % 16)), down])

    def tail(self, rank: int, rows: int) -> Any:
        """That of the first of three layers."""
        runtime = upstream("cutedsl.moe.tail_runtime")
        operation = SimpleNamespace(rank=rank, contract=SimpleNamespace(tp_size=self.tp, rms_eps=EPSILON))
        placement = runtime.MoeTailBox(None, DEVICE, self.tp, rank), 0, 3
        return runtime.PreparedTail(operation, *self._tail_weights, (rows,), placement)

    def routes(self, x: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scores = linear(x, self.router).sigmoid()
        ids = (scores + self.bias).topk(TOP).indices if ids is None else ids.cpu().long()
        return ids, SCALE * scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True)

    def check_routes(self, x: Tensor, ids: Tensor, shares: Tensor) -> None:
        """The kernels' sigmoid is a tanh.approx, so experts whose scores are nearly equal may change places."""
        (ids, expected), keys = self.routes(x, ids), linear(x, self.router).sigmoid() + self.bias
        assert ids.sort().values.diff().all(), "a row has an expert twice"
        close("the routes' scores", keys.gather(1, ids), keys.topk(TOP).values, 2**-12)
        close("the shares", shares, expected)

    def routed(self, x: Tensor, experts: Experts, ids: Tensor | None = None) -> Tensor:
        """One rank's part of the latent sum."""
        ids, shares = self.routes(x, ids)
        rows = experts.reference(linear(x, self.down).to(BF16), ids).float()
        return (shares.to(BF16)[..., None] * rows).sum(1).to(BF16)

    def output(self, x: Tensor, routed: Tensor) -> Tensor:
        """If every rank has the part `routed`."""
        normed = rms_norm(self.tp * routed, self.gain, EPSILON).to(BF16)
        return linear(normed, self.up) + self.tp * mlp(x, *self.shared).to(BF16)
