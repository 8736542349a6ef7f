"""The attention residual that several of upstream's kernels end in."""

import torch

from scenes.stage import OUTPUT, SHARED, Pointer, Stage, normal, poisoned, rms_norm, rounded
from warpsmith.emulator.machine import Access
from warpsmith.models.kimi_k3.shapes import HIDDEN

BLOCKS = 2


class Residual:
    """One call's tensors. Upstream's kernels read the prefix and the blocks before their PDL wait."""

    def __init__(self, rows: int, seed: object) -> None:
        self.before = normal(rows, HIDDEN, seed=(seed, "prefix"))
        self.prefix, self.out = self.before.clone(), poisoned(rows, HIDDEN)
        self.constants = {
            "blocks": normal(rows, 8, HIDDEN, seed=seed),
            "norm_weight": normal(HIDDEN, seed="norm", mean=1, scale=0.2),
            "qk_weight": normal(HIDDEN, seed="qk", scale=HIDDEN**-0.5),
            "output_weight": normal(HIDDEN, seed="output", mean=1, scale=0.2),
        }
        self.cfg = {"rows": rows, "hidden": HIDDEN, "num_blocks": BLOCKS, "write_index": -1}
        self.cfg |= {"prefix_stride": HIDDEN, "block_stride": HIDDEN, "blocks_stride": 8 * HIDDEN}

    def place(self, stage: Stage, out: Access = OUTPUT) -> dict[str, Pointer]:
        own = {"prefix": stage.place("prefix", self.prefix, SHARED), "out": stage.place("out", self.out, out)}
        return own | {name: stage.place(name, tensor) for name, tensor in self.constants.items()}

    def expect(self, stage: Stage, delta: dict[torch.dtype, torch.Tensor]) -> None:
        def prefix(dtype: torch.dtype) -> torch.Tensor:
            return rounded(self.before.to(dtype) + delta[dtype])

        def out(dtype: torch.dtype) -> torch.Tensor:
            blocks, norm, qk, weight = (tensor.to(dtype) for tensor in self.constants.values())
            sources = torch.cat([blocks[:, :BLOCKS], prefix(dtype)[:, None]], 1)
            return rms_norm(((rms_norm(sources, norm) @ qk).softmax(1)[..., None] * sources).sum(1), weight)

        stage.expect("prefix", self.prefix, prefix)
        stage.expect("out", self.out, out)
