"""The switchboard: which choices are on, and the one place where our kernels are launched."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch

from warpsmith.bundle.format import Bundle
from warpsmith.serving.deployment import Dims, Step, choice_name
from warpsmith.serving.manifest import Export
from warpsmith.serving.plugin import card
from warpsmith.serving.plugin.requirements import Settings

_UNALIGNED = ("slots", "accepted")  # their strides are free


class Board:
    def __init__(self, export: Export, settings: Settings) -> None:
        self.export, self.settings, self.card = export, settings, card.Card()
        self.deployment = export.manifest.deployment
        self.targets = list(dict.fromkeys(variant.target for variant in export.manifest.variants))
        self.active: set[str] = set()
        self.step: Step | None = None
        """The step that the layer seams are in, if it is one that we may take."""
        self.launches: Counter[str] = Counter()
        """By choice. A graph counts when it is captured, and not when it is replayed."""
        self._bundles: dict[tuple[object, ...], Bundle] = {}

    def load(self, target: str, step: Step) -> None:
        """Loads the variants of one choice. It must come before any graph capture."""
        for variant in self.export.manifest.variants:
            wanted = variant.dims["rows"] == step.rows and variant.dims.get("tokens", step.tokens) == step.tokens
            if variant.target == target and wanted:
                bundle = self.export.bundle(variant)
                if variant.triggers_early:
                    # Some of vLLM's kernels read, before their wait, what was written two launches back.
                    bundle = replace(bundle, launches=tuple(replace(each, pdl=False) for each in bundle.launches))
                self.card.load(bundle)
                self._bundles[target, *sorted(variant.dims.items())] = bundle

    def uses(self, target: str, step: Step | None) -> bool:
        return step is not None and choice_name(target, step) in self.active

    def launch(
        self, target: str, step: Step, dims: Dims, tensors: Mapping[str, torch.Tensor], strides: Mapping[str, int]
    ) -> bool:
        """False, having done nothing, if the tensors are not laid out as the contract says."""
        bundle = self._bundles.get((target, *sorted(dims.items())))
        if not bundle or not all(_aligned(tensor, name in _UNALIGNED) for name, tensor in tensors.items()):
            return False
        self.card.launch(bundle, tensors, strides)
        self.launches[choice_name(target, step)] += 1
        return True


def _aligned(tensor: torch.Tensor, any_stride: bool) -> bool:
    *outer, inner = tensor.stride()
    strides_fit = any_stride or all(stride * tensor.element_size() % 16 == 0 for stride in outer)
    return tensor.data_ptr() % 16 == 0 and (inner == 1 or tensor.shape[-1] == 1) and strides_fit
