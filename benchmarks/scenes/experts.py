"""Upstream's routed experts at TP8, on weights in the layout that vLLM leaves after loading."""

from collections.abc import Sequence
from functools import cache

import torch

from scenes.stage import INPUT, OUTPUT, SHARED, Pointer, Stage, normal, poisoned
from warpsmith.models.kimi_k3.shapes import LATENT, TOP

WIDTH, EXPERTS = 384, 18
WORKSPACE_BYTES, PLAN_BYTES = 16 << 20, 1 << 18
WEIGHTS = ("w13", "w13_scales", "w2", "w2_scales")
TANH_ERROR = 2**-11  # relative, by the PTX manual
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Mxfp4:
    """Random matrices, one for each expert, whose products with unit vectors have about unit size."""

    def __init__(self, rows: int, columns: int) -> None:
        rng = torch.Generator().manual_seed(rows)
        self.codes = torch.randint(256, (EXPERTS, rows, columns // 2), generator=rng, dtype=torch.uint8)
        middle = 126 - columns.bit_length() // 2
        self.scales = torch.randint(
            middle - 1, middle + 2, (EXPERTS, rows, columns // 32), generator=rng, dtype=torch.uint8
        )

    def matrix(self, expert: int) -> torch.Tensor:
        codes = torch.stack([self.codes[expert] & 15, self.codes[expert] >> 4], -1).flatten(1)
        return _E2M1[codes.int()] * torch.exp2(self.scales[expert].float() - 127).repeat_interleave(32, 1)

    def as_loaded(self, order: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows in `order`, shuffled in groups of 32; and the scales in tiles of 128 rows by 4."""
        order = order.view(-1, 8, 4).mT.flatten()
        tiles = self.scales[:, order].view(EXPERTS, -1, 4, 32, self.scales.shape[2] // 4, 4)
        return self.codes[:, order].contiguous(), tiles.transpose(2, 4).contiguous()


def mxfp8(x: torch.Tensor) -> torch.Tensor:
    """Rounded to E4M3, with the smallest power of two for each 32 values that keeps them within 448."""
    blocks = x.unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-127).exp2()
    return ((blocks / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale).flatten(-2)


def _requantized(hidden: torch.Tensor) -> torch.Tensor:
    """The faithful version has two tanh.approx, as vLLM's stock experts do. Each rounding that can flip, flips."""
    if hidden.dtype == torch.float64:
        return mxfp8(hidden)
    low, middle, high = (mxfp8(hidden * (1 + 2 * error)) for error in (-TANH_ERROR, 0, TANH_ERROR))
    return torch.where(low != middle, low, high)


@cache
def _weights() -> tuple[Mxfp4, Mxfp4, list[torch.Tensor]]:
    w13, w2 = Mxfp4(2 * WIDTH, LATENT), Mxfp4(LATENT, WIDTH)
    up_then_gate = torch.arange(2 * WIDTH).view(2, WIDTH).flip(0).T.flatten()
    return w13, w2, [*w13.as_loaded(up_then_gate), *w2.as_loaded(torch.arange(LATENT))]


def _inputs(rows: int, epoch: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids = normal(rows, EXPERTS, seed=("routes", epoch)).float().topk(TOP).indices.int()
    return normal(rows, LATENT, seed=("z", epoch)), ids


@cache
def _reference(rows: int, epoch: int, dtype: torch.dtype) -> torch.Tensor:
    (w13, w2, _), (x, ids) = _weights(), _inputs(rows, epoch)
    outputs = []
    for expert in range(EXPERTS):
        gate, up = (mxfp8(x.to(dtype)) @ w13.matrix(expert).to(dtype).T).chunk(2, 1)
        hidden = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
        outputs.append(_requantized(hidden) @ w2.matrix(expert).to(dtype).T)
    return torch.stack(outputs)[ids, torch.arange(rows)[:, None]]


def _place_weights(stage: Stage, weights: Sequence[torch.Tensor]) -> dict[str, Pointer]:
    w13, w13_scales, w2, w2_scales = (stage.place(*each) for each in zip(WEIGHTS, weights, strict=True))
    experts = len(weights[0])
    first = (w13, "16u4_align16b", (128, experts * 2 * WIDTH, LATENT // 128), (LATENT // 2, 64), (128, 128, 2), 128)
    second = [
        (w2, "16u4_align16b", (128, experts * LATENT, WIDTH // 128), (WIDTH // 2, 64), (128, *box), 128)
        for box in ((128, 2), (128, 1), (256, 1))
    ]
    maps = stage.tensor_maps(first, second[0], first, *second)
    return {"maps": maps, "w13_scales": w13_scales, "w2_scales": w2_scales}


def _place_scratch(stage: Stage) -> dict[str, Pointer]:
    sizes = {"workspace": WORKSPACE_BYTES, "plan": PLAN_BYTES}
    return {name: stage.place(name, torch.full((n,), 255, dtype=torch.uint8), SHARED) for name, n in sizes.items()}


def routed(stage: Stage, rows: int, blocks: int, epochs: int = 2) -> None:
    """The second call meets the workspace as the first left it. With few blocks, their rings wrap around."""
    pointers = _place_weights(stage, _weights()[2]) | _place_scratch(stage)
    cfg = {"rows": rows, "experts": EXPERTS, "blocks": blocks, "workspace_bytes": WORKSPACE_BYTES}
    outputs = [poisoned(rows, TOP, LATENT) for _ in range(epochs)]
    for epoch, out in enumerate(outputs):
        x, ids = _inputs(rows, epoch)
        stage.launch(
            "routed_experts",
            cfg,
            x=stage.place("x", x, INPUT),
            ids=stage.place("ids", ids, INPUT),
            **pointers,
            out=stage.place("out", out, OUTPUT),
        )
    stage.run()
    for epoch, out in enumerate(outputs):
        stage.expect("out", out, lambda dtype, epoch=epoch: _reference(rows, epoch, dtype))  # type: ignore[misc]
