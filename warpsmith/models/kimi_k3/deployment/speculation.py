"""The kernel variants that draw DSpark's drafts and verify them, and the seams that they go into."""

from collections.abc import Collection, Iterable
from typing import ClassVar

from warpsmith.export.runtime.deployment import DecodeStep, Dims
from warpsmith.models.kimi_k3 import shapes
from warpsmith.models.kimi_k3.deployment.layers import PROJECTION, LayerDeployment

SPECULATIVE = ("verify", "draft_keys", "draft_embed", "draft_attention", "draft_mlp", "markov")
VERIFY, DRAFT_KEYS, DRAFT_EMBED, DRAFT_ATTENTION, DRAFT_MLP, MARKOV = SPECULATIVE
DRAFT_LAYERS = "draft_layers"
SEAMS = {
    VERIFY: (VERIFY, PROJECTION),
    DRAFT_KEYS: (DRAFT_KEYS,),
    DRAFT_LAYERS: (DRAFT_EMBED, DRAFT_ATTENTION, DRAFT_MLP),
    MARKOV: (MARKOV, PROJECTION),
}
"""Each with its targets. The projection is the head."""
_SEAM_OF = {target: seam for seam, targets in SEAMS.items() for target in targets if target in SPECULATIVE}
_VERIFIED_PART, _MOST_VERIFIED_PARTS = 2048, 5
Calls = list[tuple[str, Dims]]


class SpeculativeDeployment(LayerDeployment, frozen=True):
    TARGETS: ClassVar = (*LayerDeployment.TARGETS, *SPECULATIVE)  # type: ignore[assignment]

    @property
    def shard(self) -> int:
        """A rank's tokens of the vocabulary."""
        return (self.model.vocab_size or 0) // self.tp

    def fitting_targets(self) -> tuple[list[str], str]:
        targets, left_out = super().fitting_targets()
        return [*targets, *(name for name in SPECULATIVE if not self.misfits(name))], left_out

    def companions(self, targets: Iterable[str]) -> list[str]:
        given = list(targets)
        own = [name for seam in self.seams_of(given) if seam in SEAMS for name in SEAMS[seam]]
        return [name for name in dict.fromkeys([*super().companions(given), *own]) if name not in given]

    def seams_of(self, targets: Iterable[str]) -> list[str]:
        return super().seams_of(_SEAM_OF.get(target, target) for target in targets)

    def steps_of(self, seam: str) -> list[DecodeStep]:
        if seam not in SEAMS:
            return super().steps_of(seam)
        steps = [step for step in self.steps() if step.tokens > 1 and step.requests <= shapes.MOST_DRAFTING]
        if seam == VERIFY and steps:  # it runs outside the CUDA graphs, where no batch is padded
            return [DecodeStep(requests + 1, self.drafts + 1) for requests in range(max(steps).requests)]
        return steps

    def rows_of(self, seam: str, step: DecodeStep) -> tuple[int, ...]:
        return tuple(dims["rows"] for _, dims in self.calls_of(seam, step)) or super().rows_of(seam, step)

    def launches(self, seam: str, target: str) -> bool:
        if seam in SEAMS:
            return target in SEAMS[seam]
        return target not in SPECULATIVE and super().launches(seam, target)

    def is_collective(self, seam: str) -> bool:
        return seam in (VERIFY, DRAFT_LAYERS, MARKOV) or super().is_collective(seam)

    def variants_among(self, target: str, exported: Collection[str]) -> list[Dims]:
        found = [] if target in SPECULATIVE else super().variants_among(target, exported)
        for seam in (seam for seam, targets in SEAMS.items() if not self.misfits(targets[0])):
            found += [
                dims for step in self.steps_of(seam) for name, dims in self.calls_of(seam, step) if name == target
            ]
        return list({tuple(dims.items()): dims for dims in found}.values())

    def calls_of(self, seam: str, step: DecodeStep) -> Calls:
        """In their order. Of `draft_layers`, all but the first are repeated for each layer."""
        drafts, group = step.tokens - 1, {"ranks": self.tp}
        rows = step.rows if seam == VERIFY else step.requests * drafts
        if seam == DRAFT_KEYS:
            return [(DRAFT_KEYS, {"rows": step.rows})]
        if seam == DRAFT_LAYERS:
            ranks = shapes.HEADS * self.tp // self.model.num_heads  # 16 where two ranks have the shapes of TP16
            heads, width = shapes.DRAFT_HEADS // ranks, shapes.DRAFT_WIDTH // ranks
            return [
                (DRAFT_EMBED, {**group, "rows": rows, "shard": self.shard}),
                (DRAFT_ATTENTION, {"heads": heads, "requests": step.requests, "drafts": drafts, "rows": rows}),
                (DRAFT_MLP, {**group, "rows": rows, "k": heads * shapes.VALUE, "width": width}),
            ]
        places = {"tokens": step.tokens} if seam == VERIFY else {"drafts": drafts}
        dims = {**group, "requests": step.requests, **places, "rows": rows, "shard": self.shard}
        head = {"rows": rows, "n": self.shard, "k": shapes.HIDDEN}
        return [(PROJECTION, head), (seam, dims)] if seam in SEAMS else []

    def misfits(self, target: str) -> list[str]:
        if target not in SPECULATIVE:
            return super().misfits(target)
        problems, (parts, rest) = self._layer_misfits(), divmod(self.model.vocab_size or 0, self.tp * _VERIFIED_PART)
        if not self.steps_of(_SEAM_OF[target]):
            problems.append(f"it needs --drafts, and the rows of 1 to {shapes.MOST_DRAFTING} requests with theirs")
        if rest or parts not in (*range(1, _MOST_VERIFIED_PARTS + 1), 2 * _MOST_VERIFIED_PARTS):
            problems.append(f"vocab_size is {self.model.vocab_size}, not {shapes.VOCABULARY}")
        return [f"{target}: {problem}" for problem in problems]
