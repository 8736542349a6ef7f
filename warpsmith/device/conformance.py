"""Compares what the card computes with what the emulator computed when the kit was written."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.workload import Workload
from warpsmith.device.driver import Device
from warpsmith.device.rotation import Rotation
from warpsmith.files import digest

OPERAND_BYTES = 32
_FLOATS = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "tf32": torch.float32,
    "f64": torch.float64,
}


class Expected(NamedTuple):
    forms: list[str]
    result_types: list[str]
    operands: np.ndarray
    """Four 64-bit words for each thread."""
    results: np.ndarray
    """One such word for each form and thread."""

    def to_bytes(self) -> bytes:
        np.savez_compressed(file := io.BytesIO(), **self._asdict())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        forms, types, *arrays = map(np.load(io.BytesIO(data)).get, cls._fields)
        return cls(forms.tolist(), types.tolist(), *arrays)


def run_forms(device: Device, bundle: Bundle, expected: Expected) -> np.ndarray:
    operands, results = (torch.from_numpy(each.view(np.uint8).flatten()) for each in expected[2:])
    symbols = {"source": device.allocate(len(operands)), "target": device.allocate(len(results))}
    device.upload(symbols["source"], operands)
    device.load(bundle)
    device.launch(bundle, symbols)
    device.download(results, symbols["target"])
    device.release()
    return results.numpy().view(np.uint64).reshape(expected.results.shape)


def compare(expected: Expected, results: np.ndarray) -> dict[str, Any]:
    """`differences` has an example for each form that the card computes otherwise."""
    differences = {}
    for form, kind, ours, theirs in zip(*expected[:2], expected.results, results, strict=True):
        if len(wrong := np.flatnonzero(~_agree(form, kind, expected.operands, ours, theirs))):
            first = wrong[0]
            operands = ", ".join(f"{each:#x}" for each in expected.operands[first])
            differences[form] = f"of {operands}, the emulator gives {ours[first]:#x} and the card {theirs[first]:#x}"
    return {"forms": len(expected.forms), "differences": differences}


def compare_outputs(
    device: Device, workload: Workload, bundle: Bundle, emulated: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Of one call of a kernel. They need not be identical, since ptxas fuses multiplies with adds."""
    (rotation := Rotation(device, workload, 1)).begin_epoch()
    if inputs_digest(workload) != emulated["inputs"].item():
        device.release()
        return {"skipped": "this version of torch draws other inputs from the same seed"}
    device.load(bundle)
    rotation.launch_all(bundle)
    rotation.problem_in(0)
    device.release()
    pairs = [(emulated[name], values) for name, values in outputs_of(workload).items()]
    same = np.concatenate([(ours == theirs) | np.isnan(ours) & np.isnan(theirs) for ours, theirs in pairs])
    gaps = (np.nan_to_num(abs(ours - theirs)).max() / (np.nan_to_num(abs(theirs)).max() or 1) for ours, theirs in pairs)
    return {"outputs": {"identical": float(same.mean()), "largest_gap": float(max(gaps))}}


def inputs_digest(workload: Workload) -> str:
    return digest(
        *(
            each.tensor(workload.memory[each.name]).contiguous().view(torch.uint8).numpy().tobytes()
            for each in workload.buffers.values()
            if each.kind == "input"
        )
    )


def outputs_of(workload: Workload) -> dict[str, np.ndarray]:
    written = (each for each in workload.buffers.values() if each.kind == "output")
    return {f"output {each.name}": each.view(workload.memory[each.name]).float().flatten().numpy() for each in written}


def _agree(form: str, kind: str, operands: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """To the bit, but for the payload of a NaN, and the error that the manual allows an approximate instruction."""
    if not (dtype := _FLOATS.get(kind.removesuffix("x2"))):
        return ours == theirs
    lanes, name = 2 if kind.endswith("x2") else 1, form.partition(".")[0]
    a, b = (
        torch.from_numpy(each.copy()).view(dtype).view(len(each), -1)[:, :lanes].double() for each in (ours, theirs)
    )
    close = (a.isnan() & b.isnan()) | ((a == b) & (a.signbit() == b.signbit()))
    if ".approx" in form or ".full" in form:
        bounded = name in ("sin", "cos", "tanh", "lg2")  # their error is absolute
        tolerance = max(4 * torch.finfo(dtype).eps, 2**-9 if name == "tanh" else 2**-13 if bounded else 2**-18)
        close |= (a - b).abs() <= tolerance * b.abs().clamp(
            1 if bounded else 2**18 * torch.finfo(dtype).tiny, torch.finfo(dtype).max
        )
    undefined = (
        abs(operands[:, 0].astype(np.uint32).view(np.float32)) > 100 * np.pi if name in ("sin", "cos") else False
    )
    return np.asarray(close.all(1).numpy() | undefined)
