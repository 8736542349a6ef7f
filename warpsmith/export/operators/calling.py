"""Calls an exported operator: checks its arguments, makes its outputs, and launches its bundle."""

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from warpsmith.bundle.format import Bundle
from warpsmith.device import driver
from warpsmith.export.operators.matching import Variant, choose

SETTLED = "settled"
READ_EARLY = ("constant", "settled_input", "settled_state")


class Card:
    """One GPU, and the stream that torch is using on it."""

    def __init__(self, index: int, arch: str, sms: int) -> None:
        card = torch.cuda.get_device_properties(index)
        if (found := (f"sm_{card.major}{card.minor}a", card.multi_processor_count)) != (arch, sms):
            raise RuntimeError(
                f"these kernels were checked for {arch} with {sms} SMs, and the {card.name} is {found[0]} "
                f"with {found[1]}; export them again with that --gpu"
            )
        self._index, self._launcher, self._loaded, self._loading = (
            index,
            driver.Launcher(arch),
            set[object](),
            threading.Lock(),
        )
        self._context = driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", index))

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self._index).cuda_stream)

    def capture(self) -> int:
        """The number of the CUDA graph that is being captured, or 0."""
        status, capturing, number, *_ = driver.cuda.cuStreamGetCaptureInfo(self.stream())
        return int(number) if not int(status) and int(capturing) else 0

    def launch(self, bundle: Bundle, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, float]) -> None:
        key = bundle.cubin, *((each.kernel, each.shared_bytes) for each in bundle.launches)
        driver.call("cuCtxPushCurrent", self._context)
        try:
            with self._loading:
                if key not in self._loaded:
                    self._launcher.load(bundle)
                    self._loaded.add(key)
            addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
            self._launcher.launch_on(self.stream(), bundle, {**scalars, **addresses})
        finally:
            driver.call("cuCtxPopCurrent")


@cache
def card_for(device: torch.device, arch: str, sms: int) -> Card:
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}, and these kernels need a CUDA device")
    return Card(device.index, arch, sms)


class Operator:
    def __init__(self, manifest: Mapping[str, Any], name: str, read_bundle: Callable[[str], bytes]) -> None:
        own, self.name, self._chip = manifest["operators"][name], name, (manifest["arch"], manifest["sms"])
        self.arguments: dict[str, str] = own["arguments"]
        """By name, the type in torch's schema."""
        self.outputs: dict[str, str] = own["outputs"]
        """By name, the dtype."""
        self._variants = [Variant.from_json(each) for each in own["variants"]]
        self._bundle = cache(lambda path: Bundle.from_bytes(read_bundle(path)))
        self._scratch: dict[tuple[object, ...], tuple[object, torch.Tensor]] = {}

    def shapes(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        """The outputs alone, for tracing. Sizes may be symbols, so their ranges are checked when the call is made."""
        variant, known = choose(self.name, self._variants, _without_flag(given), values_too=False)
        return list(self._outputs(variant, known, _device(self.name, given)).values())

    def __call__(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        variant, known = choose(self.name, self._variants, _without_flag(given))
        card, bundle = card_for(device := _device(self.name, given), *self._chip), self._bundle(variant.bundle)
        tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
        self._require_placed(variant, tensors)
        used, outputs = (
            set[str]().union(*(each.symbols for each in bundle.launches)),
            self._outputs(variant, known, device),
        )
        for name, memory in variant.buffers.items():
            if memory.role == "uniforms" and name not in tensors:
                tensors[name] = torch.rand(memory.layout(known)[0], dtype=torch.float32, device=device)
            elif memory.role == "scratch" and name in used:
                tensors[name] = self._own_scratch(card, variant, name, known, device)
        launches = list(bundle.launches)
        if not given.get(SETTLED) and any(each.role in READ_EARLY for each in variant.buffers.values()):
            launches[0] = replace(launches[0], pdl=False)  # the kernel before may have written what it reads early
        if variant.triggers_early:
            launches[-1] = replace(launches[-1], pdl=False)  # the kernel after may read what was written two back
        card.launch(replace(bundle, launches=tuple(launches)), tensors | outputs, {n: known[n] for n in variant.ranges})
        return list(outputs.values())

    def _outputs(self, variant: Variant, known: Mapping[str, Any], device: torch.device) -> dict[str, torch.Tensor]:
        """One that this variant does not write is empty."""
        memories = {name: variant.buffers.get(name) for name in self.outputs}
        return {
            name: torch.empty_strided(
                *(each.layout(known) if each else ([0], [1])),
                dtype=getattr(torch, each.dtype if each else self.outputs[name]),
                device=device,
            )
            for name, each in memories.items()
        }

    def _own_scratch(
        self, card: Card, variant: Variant, name: str, known: Mapping[str, Any], device: torch.device
    ) -> torch.Tensor:
        """Zeros at first, then kept. Streams run side by side, and so may graphs, so each has its own."""
        memory, graph = variant.buffers[name], card.capture()
        key, made_for = (device, card.stream(), bool(graph), id(variant), name), (graph, layout := memory.layout(known))
        if self._scratch.get(key, (None,))[0] != made_for:
            scratch = torch.empty_strided(*layout, dtype=getattr(torch, memory.dtype), device=device)
            self._scratch[key] = made_for, scratch.zero_()
        return self._scratch[key][1]

    def _require_placed(self, variant: Variant, tensors: Mapping[str, torch.Tensor]) -> None:
        for name in (name for name, each in tensors.items() if each.data_ptr() % 16):
            raise ValueError(f"{self.name}: {name} must be aligned to 16 bytes; pass a clone of it")
        for written, other in itertools.permutations(tensors, 2):
            if variant.buffers[written].role.endswith(("state", "mailbox")) and _overlap(
                tensors[written], tensors[other]
            ):
                raise ValueError(f"{self.name}: {written} is written in place, and shares its memory with {other}")


def _without_flag(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name != SETTLED}


def _device(name: str, given: Mapping[str, Any]) -> torch.device:
    devices = {each.device for each in given.values() if isinstance(each, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(
            f"{name}: its tensors must be on one device, and are on {' and '.join(sorted(map(str, devices)))}"
        )
    return devices.pop()


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Views of one buffer that lie side by side in each row, such as two caches in one page, do not."""

    def extent(tensor: torch.Tensor, first: int = 0) -> int:
        steps = zip(tensor.shape[first:], tensor.stride()[first:], strict=True)
        return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize

    low, high = sorted((one, other), key=torch.Tensor.data_ptr)
    if (gap := high.data_ptr() - low.data_ptr()) >= extent(low):
        return False
    pitch, own = (each.stride(0) * each.itemsize if each.ndim else 0 for each in (low, high))
    return not (pitch == own > 0 and extent(low, 1) <= gap % pitch <= pitch - extent(high, 1))
