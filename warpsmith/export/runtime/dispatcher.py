"""Which choices are on, and the one place where our kernels are launched."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Generic, NamedTuple

import torch

from warpsmith.bundle.format import Bundle
from warpsmith.export.runtime import card
from warpsmith.export.runtime.deployment import DecodeStep, Dims, ModelDeployment
from warpsmith.export.runtime.manifest import Export
from warpsmith.export.runtime.requirements import Settings

Scratch = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


class KernelCall(NamedTuple):
    """One variant with its arguments, by the names in its contract."""

    target: str
    dims: Dims
    tensors: Mapping[str, torch.Tensor]
    scalars: Mapping[str, int]

    @property
    def variant(self) -> tuple[object, ...]:
        return _variant(self.target, self.dims)


class Dispatcher(Generic[ModelDeployment]):
    def __init__(self, export: Export, deployment: ModelDeployment, settings: Settings) -> None:
        self.export, self.settings, self.card = export, settings, card.Card()
        self.deployment, self.seams = deployment, deployment.seams_of(export.manifest.targets())
        self.active: set[str] = set()
        self.step: DecodeStep | None = None
        """The step that the layer seams are in, if it is one that we may take."""
        self.launches: Counter[str] = Counter()
        """By choice. A graph counts when it is captured, and not when it is replayed."""
        self._bundles: dict[tuple[object, ...], Bundle] = {}
        self._triggers_early: set[tuple[object, ...]] = set()
        self._scratch: dict[DecodeStep, dict[object, dict[str, torch.Tensor]]] = {}

    def load(self, seam: str, step: DecodeStep) -> None:
        """Loads the variants of one choice. It must come before any graph capture."""
        rows = self.deployment.rows_of(seam, step)
        for variant in self.export.manifest.variants:
            wanted = variant.dims["rows"] in rows and variant.dims.get("tokens", step.tokens) == step.tokens
            if wanted and self.deployment.launches(seam, variant.target):
                self.card.load(bundle := self.export.bundle(variant))
                self._bundles[key := _variant(variant.target, variant.dims)] = bundle
                if variant.triggers_early:
                    self._triggers_early.add(key)

    def uses(self, seam: str, step: DecodeStep | None) -> bool:
        return step is not None and self.deployment.choice_name(seam, step) in self.active

    def switch_off(self) -> None:
        self.active, self.step = set(), None

    def has(self, target: str, dims: Dims) -> bool:
        return _variant(target, dims) in self._bundles

    def fits(self, call: KernelCall) -> bool:
        """Whether it was exported, and the tensors are laid out as the contract says."""
        return call.variant in self._bundles and all(map(_aligned, call.tensors.values()))

    def launch(self, seam: str, step: DecodeStep, call: KernelCall, *, before_ours: bool = False) -> bool:
        """False, having done nothing, if it does not fit. `before_ours` promises that one of our kernels is next."""
        if not self.fits(call):
            return False
        bundle = self._bundles[call.variant]
        if call.variant in self._triggers_early and not before_ours:
            # Some of vLLM's kernels read, before their wait, what was written two launches back.
            bundle = replace(bundle, launches=(*bundle.launches[:-1], replace(bundle.launches[-1], pdl=False)))
        self.card.launch(bundle, call.tensors, call.scalars)
        self.launches[self.deployment.choice_name(seam, step)] += 1
        return True

    def scratch(
        self, step: DecodeStep, owner: object, wanted: Scratch, device: torch.device
    ) -> dict[str, torch.Tensor]:
        """Zeros at first, then kept. Each variant owns its own, since the gates never gave it another's leavings."""
        known = self._scratch.setdefault(step, {})
        if owner not in known:
            known[owner] = {name: torch.zeros(size, dtype=kind, device=device) for name, (kind, size) in wanted.items()}
        return known[owner]

    def free_unused(self) -> None:
        used = {step for step in self._scratch if any(self.uses(seam, step) for seam in self.seams)}
        self._scratch = {step: self._scratch[step] for step in used}
        self.card.release()


def _variant(target: str, dims: Dims) -> tuple[object, ...]:
    return target, *sorted(dims.items())


def _aligned(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    is_index = tensor.dtype in (torch.int32, torch.int64)  # their strides are free
    strides_fit = is_index or all(stride * tensor.element_size() % 16 == 0 for stride in outer)
    return tensor.data_ptr() % 16 == 0 and (inner == 1 or tensor.shape[-1] == 1) and strides_fit
